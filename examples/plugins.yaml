# python -m asr.train --config examples/plugins.yaml
data: {dataset: digits, data_path: data/digits, num_features: 40, cache_features: true}
model_type: examples/plugins.py:ConvNet
model: {width: 96, depth: 3}
criterion_type: examples/plugins.py:SmoothedCTC
criterion: {smoothing: 0.05}
optim: {batch_size: 16, epochs: 20, optimizer: adamw, learning_rate: 0.002, schedule: cosine}
evaluation:
  metrics: {accuracy: "examples/plugins.py:SentenceAccuracy"}
  monitor: accuracy
  direction: max
callbacks:
  - {type: "examples/plugins.py:GoodEnough", options: {wer: 10}}
