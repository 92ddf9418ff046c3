# How likely a model finds each answer of answers.jsonl.
task: answers
dataset_path: json
dataset_kwargs: {data_files: {test: docs/examples/answers.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: prompt
doc_to_target: completion
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
