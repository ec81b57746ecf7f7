# A large, general image set at low resolution, stored small.
size: 224
patch: 14
views: 2
codec: compact
