// Registers the operators of vLLM 0.36's standalone CPU runner, which the kernels of 0.32 lack.
#include <torch/library.h>

#include "block_table.cpp"
#include "input_batch.cpp"
#include "sampling_kernels.cpp"

using namespace cpu_utils;

#define REGISTER(name) library.def(#name, &name)

TORCH_LIBRARY_FRAGMENT(_C, library) {
  REGISTER(apply_logit_bias_cpu);
  REGISTER(combine_sampled_and_draft_tokens_cpu);
  REGISTER(compute_slot_mapping_cpu);
  REGISTER(gather_block_table_cpu);
  REGISTER(get_prompt_logprobs_token_ids_cpu);
  REGISTER(gumbel_sample_cpu);
  REGISTER(post_update_cpu);
  REGISTER(prepare_mrope_positions_cpu);
  REGISTER(prepare_pos_seq_lens_cpu);
  REGISTER(prepare_prefill_inputs_cpu);
}
