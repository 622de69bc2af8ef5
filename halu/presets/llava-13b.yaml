# HALP and SSP on LLaVA-1.5-13B. It needs GPUs of 40 GB or more, or several smaller ones per worker.
model: llava-hf/llava-1.5-13b-hf
task: caption
max_new_tokens: 128
data: {source: coco, limit: 5000}
detectors: [halp, ssp, linear, objects, fusion]
# SSP keeps 0.3 to 0.4 GB for each training and validation row, on the GPU or in host memory as far as they hold it.
split: {train_labels: 400, validation_labels: 200}
