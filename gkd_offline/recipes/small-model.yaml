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
  quick_size: 140
  accurate_size: 224
  # The budget.
  view_size: 280
  most_images: 1000
  labelled_views: 1
  unlabelled_views: 3
  quick_steps: 600
  accurate_steps: 300
  rival_steps: 300
  batch: 4
gpu:
  view_size: 448
  most_images: 10000
  labelled_views: 2
  unlabelled_views: 6
  quick_steps: 6000
  accurate_steps: 6000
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
    <<: &model {run: segment, encoder: $student, blocks: $blocks, head: fast, data: $train, batch_size: $batch}
    cache: &caches [$unlabelled_cache, $labelled_cache]
    crop: $quick_size
    image_size: $quick_size
    steps: $quick_steps
  accurate:
    <<: *model
    cache: *caches
    crop: $accurate_size
    image_size: $accurate_size
    steps: $accurate_steps
  rival:
    <<: *model
    if: $test
    steps: $rival_steps
    variants:
      undistilled: {crop: $quick_size, image_size: $quick_size}
      teacher: {encoder: $teacher, blocks: null, crop: $accurate_size, image_size: $accurate_size}
  scores:
    run: eval
    if: $test
    data: $test
    variants:
      quick: {model: $quick}
      accurate: {model: $accurate}
      rival: {model: $rival}
