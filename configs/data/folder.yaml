# Your own images under data.root: class folders, a table of labels, or shards.
name: folder
exif_orientation: true
