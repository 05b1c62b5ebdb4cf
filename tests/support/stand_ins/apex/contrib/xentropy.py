import torch
import torch.nn.functional as F


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False):
        if logits.dim() != 2 or labels.shape != logits.shape[:1]:
            raise RuntimeError("needs 2-D logits and one label a row")
        if labels.dtype != torch.int64 or not labels.is_contiguous():
            raise RuntimeError("needs contiguous int64 labels")
        if half_to_float and logits.dtype != torch.float16:
            raise RuntimeError("half_to_float needs fp16 logits")
        if ((labels < 0) | (labels >= logits.shape[1])).any():  # padding is no exception
            raise IndexError("the real kernel would read out of bounds")

        log_probs = logits.float().log_softmax(1)
        losses = -smoothing * log_probs.mean(1) - (1 - smoothing) * log_probs.gather(1, labels[:, None])[:, 0]
        ctx.save_for_backward(logits, labels)
        ctx.smoothing, ctx.padding_idx, ctx.half_to_float = smoothing, padding_idx, half_to_float
        return losses.masked_fill(labels == padding_idx, 0)

    @staticmethod
    def backward(ctx, grad_loss):
        logits, labels = ctx.saved_tensors
        if logits.dtype != torch.float32 and not ctx.half_to_float:
            raise RuntimeError("an fp32 gradient needs fp32 logits, or fp16 logits and half_to_float")

        classes = logits.shape[1]
        wanted = (1 - ctx.smoothing) * F.one_hot(labels, classes) + ctx.smoothing / classes
        rows = grad_loss.masked_fill(labels == ctx.padding_idx, 0)[:, None] * (logits.float().softmax(1) - wanted)
        grad = torch.empty_like(logits)  # takes the logits' strides, and is then filled as if it were contiguous
        grad.as_strided(rows.shape, (classes, 1)).copy_(rows)
        return grad, None, None, None, None
