name: folder
exif_orientation: true
