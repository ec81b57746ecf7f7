# Each record also holds two masks and the teacher's tokens under them, for --mask-target masked.
size: 512
patch: 16
views: 4
masked_views: 2
codec: compact
