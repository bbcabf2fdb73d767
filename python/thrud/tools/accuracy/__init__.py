"""Measures what each cache format costs a model's predictions.

`with_transformers.measure` and `with_vllm.measure` each return a `report.Report`.
"""
