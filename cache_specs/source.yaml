# Source-domain images at the segmenter's own resolution.
size: 512
patch: 16
views: 8
codec: int8
