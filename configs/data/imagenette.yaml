# Ten ImageNet classes at a short side of 320 px, downloaded into the cache on first use.
name: imagenette
