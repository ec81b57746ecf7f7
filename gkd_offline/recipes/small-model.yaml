description: >-
  Two small models, quick and accurate: a cut foundation model that learns from your labels and from its whole self.
  Set train. images (unlabelled pictures of the places where the model will run) and test are optional.
vars:
  train: data/train
  images: []
  test: []
  teacher: dinov2_vits14
  student: dinov2_vits14
  blocks: 9
  # A cached view is part of a picture. In a crop of about 0.8 of the size, things look as large as they will in use.
  quick_size: 140
  quick_crop: 112
  accurate_size: 224
  accurate_crop: 182
  # The budget.
  view_size: 280
  most_images: 1000
  labelled_views: 1
  unlabelled_views: 4
  quick_steps: 1000
  accurate_steps: 200
  rival_steps: 300
  batch: 4
gpu:
  view_size: 448
  most_images: 10000
  labelled_views: 2
  unlabelled_views: 6
  quick_steps: 6000
  accurate_steps: 3000
  rival_steps: 2000
  batch: 16
stages:
  labelled_cache:
    <<: &cache {run: build, teacher: $teacher, size: $view_size, patch: 14, augment: crop, limit: $most_images}
    images: $train
    views: $labelled_views
  unlabelled_cache:
    <<: *cache
    if: $images
    images: $images
    views: $unlabelled_views
  quick:
    <<: &model {run: segment, data: $train, batch_size: $batch, inference: whole}
    encoder: $student
    blocks: $blocks
    head: fast
    cache: &caches [$unlabelled_cache, $labelled_cache]
    crop: $quick_crop
    image_size: $quick_size
    steps: $quick_steps
  accurate:
    <<: *model
    init: $quick
    cache: *caches
    crop: $accurate_crop
    image_size: $accurate_size
    steps: $accurate_steps
  rival:
    <<: *model
    if: $test
    head: fast
    steps: $rival_steps
    variants:
      undistilled: {encoder: $student, blocks: $blocks, crop: $quick_size, image_size: $quick_size}
      teacher: {encoder: $teacher, crop: $accurate_size, image_size: $accurate_size}
  scores:
    run: eval
    if: $test
    data: $test
    variants:
      quick: {model: $quick}
      accurate: {model: $accurate}
      rival: {model: $rival}
