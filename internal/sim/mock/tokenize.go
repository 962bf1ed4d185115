package mock

import (
	"encoding/json/v2"
	"net/http"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func (s *Server) tokenize(c *call) error {
	j, err := s.newJob(c, prompt.Chat, "")
	if err == nil && !c.fields["messages"].Exists() {
		j, err = s.newJob(c, prompt.Completion, "", "prompt")
	}
	if err != nil {
		return err
	}
	if s.config.Engine == SGLang && c.fields["continue_final_message"].Bool() && c.fields["add_generation_prompt"].Type == gjson.False {
		return badRequest("", "continue_final_message needs add_generation_prompt to open the assistant turn.")
	}
	if s.config.Engine == SGLang && c.fields["stream"].Bool() {
		return &refusal{http.StatusNotImplemented, "NotImplementedError", "", "OpenAIServingTokenize does not support streaming requests"}
	}
	tokens, err := s.tokens(j.request, len(c.body))
	if codec := s.config.TokenizeCodec; codec != nil && err == nil {
		tokens, err = codec.Tokens(nil, j.request)
	}
	if err != nil {
		return err
	}
	return c.reply(object{"count": len(tokens), "max_model_len": s.config.MaxContext, "tokens": tokens, "token_strs": nil})
}

func (s *Server) detokenize(c *call) error {
	if _, err := s.newJob(c, prompt.Other, "", "tokens"); err != nil {
		return err
	}
	var tokens []uint32
	if err := json.Unmarshal([]byte(c.fields["tokens"].Raw), &tokens); err != nil {
		return invalid("tokens", "tokens must be a list of token ids.")
	}
	if err := s.checkIDs(tokens); err != nil {
		return err
	}
	return c.reply(object{"prompt": string(s.config.Codec.Tokenizer().AppendText(nil, tokens))})
}

func (s *Server) renderChat(c *call) error {
	j, err := s.chatJob(c)
	if err != nil {
		return err
	}
	return c.reply(j.rendered()[0])
}

func (s *Server) renderCompletions(c *call) error {
	j, err := s.completionsJob(c)
	if err != nil {
		return err
	}
	return c.reply(j.rendered())
}

// rendered describes each prompt of the job as vLLM's render routes do.
func (j *job) rendered() (requests []object) {
	for i := 0; i < len(j.sequences); i += j.choices {
		q := j.sequences[i]
		requests = append(requests, object{
			"request_id": j.id, "model": j.model, "token_ids": q.tokens[:q.PromptTokens], "features": nil,
			"sampling_params": object{"n": j.choices, "max_tokens": q.OutputTokens},
			"stream":          j.request.Stream, "cache_salt": orNull(q.salt), "priority": 0,
		})
	}
	return requests
}
