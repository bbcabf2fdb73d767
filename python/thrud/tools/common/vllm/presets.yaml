# The presets of `thrud serve`. None has been run with these weights.

qwen: &qwen
  model: QUASAR-QAT/Qwen3.8-27B-QUASAR-NVFP4
  served-model-name: Qwen/Qwen3.8-27B
  attention-backend: THRUD
  kv-cache-dtype: fp6_e2m3

  max-model-len: 200K
  max-num-seqs: 8
  max-num-batched-tokens: 16K
  gpu-memory-utilization: 0.8 # A Jetson or a Spark shares this memory with the system.

  enable-prefix-caching: true
  enable-chunked-prefill: true
  async-scheduling: true
  optimization-level: 3

  mamba-cache-dtype: bfloat16
  mamba-ssm-cache-dtype: bfloat16

  mm-encoder-attn-backend: TORCH_SDPA # vLLM's default for images is reported to crash on Thor.

  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3

  speculative-config: {method: mtp, num_speculative_tokens: 3}

vocab-32k: &vocab-32k
  THRUD_DRAFT_VOCAB: draft_vocab.json # Where `thrud draft-vocab` writes by default.
  THRUD_DRAFT_VOCAB_SIZE: "32768"

presets:
  qwen3.8-27b-mtp3:
    about: MTP with 3 drafts
    options: *qwen

  qwen3.8-27b-mtp3-int8head:
    about: MTP with 3 drafts, int8 head
    options: *qwen
    environment: {THRUD_LM_HEAD: int8}

  qwen3.8-27b-mtp3-vocab32k:
    about: MTP with 3 drafts, 32K draft vocabulary
    options: *qwen
    environment: *vocab-32k

  qwen3.8-27b-mtp3-int8head-vocab32k:
    about: MTP with 3 drafts, int8 head, 32K draft vocabulary
    options: *qwen
    environment: {<<: *vocab-32k, THRUD_LM_HEAD: int8}

  qwen3.8-27b-mtp5-int8head-vocab64k:
    about: MTP with 5 drafts, int8 head, 64K draft vocabulary
    options: &mtp5
      <<: *qwen
      speculative-config: {method: mtp, num_speculative_tokens: 5}
    environment: {<<: *vocab-32k, THRUD_LM_HEAD: int8, THRUD_DRAFT_VOCAB_SIZE: "65536"}

  qwen3.8-27b-dspark7:
    about: DSpark with 7 drafts
    options:
      <<: *qwen
      speculative-config:
        method: dspark
        model: Doopeworld/Qwen3.8-27B-DSpark-vLLM
        num_speculative_tokens: 7
        draft_sample_method: probabilistic
        attention_backend: THRUD

  # The fp8 head is less accurate, and no smaller. These are for those who already use them.
  qwen3.8-27b-mtp3-fp8head:
    about: MTP with 3 drafts, fp8 head (prefer int8)
    options: *qwen
    environment: {THRUD_LM_HEAD: fp8}

  qwen3.8-27b-mtp3-fp8head-vocab32k:
    about: MTP with 3 drafts, fp8 head (prefer int8), 32K draft vocabulary
    options: *qwen
    environment: {<<: *vocab-32k, THRUD_LM_HEAD: fp8}

  qwen3.8-27b-mtp5-fp8head-vocab64k:
    about: MTP with 5 drafts, fp8 head (prefer int8), 64K draft vocabulary
    options: *mtp5
    environment: {<<: *vocab-32k, THRUD_LM_HEAD: fp8, THRUD_DRAFT_VOCAB_SIZE: "65536"}
