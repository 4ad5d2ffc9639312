"""The size, shape, position and intensity of objects and classes, as `znn measure` tabulates them."""
