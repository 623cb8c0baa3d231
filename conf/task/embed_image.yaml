_target_: pipeline.tasks.embed_image.EmbedImage
normalize: null
