package prompt

import (
	"slices"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// transferFields tell an engine where to get a prompt's blocks, or where to send them. Engines trust
// them: a wrong one can kill the engine, or fill its cache with another prompt's blocks.
var transferFields = []string{
	"kv_transfer_params", "ec_transfer_params", // vLLM's.
	"bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "disagg_prefill_dp_rank", // SGLang's.
}

// extraArguments is the object whose members vLLM passes to its core as if they were the body's own transfer fields.
const extraArguments = "vllm_xargs"

// nests are the objects in which transfer fields count too. vLLM's generate route has them in sampling_params.extra_args.
var nests = []string{extraArguments, "sampling_params", "extra_args"}

// Disarming returns the fields with which AppendWith leaves out the client's own transfer fields, or nil if it has none.
func (r *Request) Disarming() (fields []Field) {
	if !isArmed(r.body) && !r.body.Partial() { // What is not indexed cannot be checked, and AppendWith leaves it out.
		return nil
	}
	for _, name := range transferFields {
		fields = append(fields, Field{Name: name})
	}
	return append(fields, disarmedNests(r.body, fields, 2)...)
}

// disarmedNests returns the last of each of an object's nests without these fields, down to a depth.
func disarmedNests(object jsonscan.Value, without []Field, depth int) (fields []Field) {
	for _, name := range nests {
		nest := Field{name, object.Get(name).Raw()}
		if inner, _ := jsonscan.Parse(nest.Value); inner.Kind() == jsonscan.Object && depth > 0 {
			nest.Value = string((&Request{body: inner}).AppendWith(nil, slices.Concat(without, disarmedNests(inner, without, depth-1))...))
		}
		fields = append(fields, nest)
	}
	return fields
}

func isArmed(object jsonscan.Value) bool {
	for name, value := range object.Members() {
		if slices.Contains(transferFields, name) || slices.Contains(nests, name) && isArmed(value) {
			return true
		}
	}
	return false
}

// Disarmed returns a body without its transfer fields. One that is not a JSON object is returned empty.
func Disarmed(body []byte) []byte {
	r, err := Parse(Other, body)
	if err != nil {
		return nil
	}
	if fields := r.Disarming(); fields != nil {
		return r.AppendWith(nil, fields...)
	}
	return body
}

// Whole reports whether vLLM would go wrong if one engine computed the prompt and another wrote the reply.
// It errs towards yes, since engines take a string such as "2" for a number.
func (r *Request) Whole() bool {
	whole := r.batch.Present() || r.route > Other
	for name, value := range r.body.Members() {
		if !value.Present() {
			continue
		}
		switch name {
		case "n", "best_of": // Each sequence would read the blocks, which the first read frees.
			whole = whole || value.Raw() != "1"
		case "use_beam_search", "background", "echo":
			whole = whole || value.Raw() != "false"
		case "prompt_logprobs", "routed_experts_prompt_start": // Only the engine that computes a prompt has these.
			whole = true
		case "prompt_embeds", "previous_response_id":
			whole = true
		case "request_id": // It names a response, and is also what pairs the halves of one.
			whole = whole || r.API == Responses
		case "truncate_prompt_tokens": // At -1 the cut depends on the limit of the reply, in which the halves differ.
			whole = whole || count(value) == 0
		case "truncation":
			whole = whole || value.Text() != "disabled"
		case "tools":
			whole = whole || r.API == Responses && hasHostedTool(value)
		}
	}
	return whole || r.body.Partial()
}

// hasHostedTool reports whether the engine may run a tool itself. It would then read the blocks again, for a longer prompt.
func hasHostedTool(tools jsonscan.Value) bool {
	for tool := range tools.Elements() {
		if kind := tool.Get("type").Text(); kind != "function" && kind != "custom" && kind != "namespace" {
			return true
		}
	}
	return false
}

// EchoesLogprobs reports whether a completion asks for the log probabilities of its prompt.
func (r *Request) EchoesLogprobs() bool {
	if r.route == Generate {
		asked := r.body.Get("return_logprob")
		return flag(asked, false) || asked.Kind() == jsonscan.Array
	}
	return r.API == Completion && flag(r.body.Get("echo"), false) && r.body.Get("logprobs").Present()
}

// HidesReasoning reports whether a stream may show nothing for long after its first token.
func (r *Request) HidesReasoning() bool { return !flag(r.body.Get("include_reasoning"), true) }
