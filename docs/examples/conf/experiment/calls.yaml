# @package _global_
steps:
  heard: {model: whisper_tiny}
  mood: {model: sst2, precision: int8, data: {column: heard_prediction}}
  vector: {model: minilm, data: {column: heard_prediction}, where: {mood_prediction: NEGATIVE}}
