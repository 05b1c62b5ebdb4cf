# ImageNet under data.root, as class folders, its original archives, or shards.
name: imagenet
