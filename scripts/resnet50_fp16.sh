#!/usr/bin/env bash
# Trains resnet50 on ImageNet on one node's 8 GPUs (GPUS=4 for four).
set -euo pipefail
root=${1:?usage: $0 IMAGENET_ROOT [KEY=VALUE...]}
shift
exec torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node="${GPUS:-8}" "$(dirname "$0")/../train.py" \
    experiment=resnet50_fp16 "data.root='$root'" "$@"
