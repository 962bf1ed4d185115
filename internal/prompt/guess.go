package prompt

import (
	"errors"
	"fmt"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

var promptFields = [Other]string{Chat: "messages", Completion: "prompt", Responses: "input", Messages: "messages", Embeddings: "input"}

// ParseAs is Parse for a body that came by no route, with the name of its API. Without
// a name, a body with "prompt" is a Completion, and one with "input" a Responses request.
// One with "messages" is a Chat, unless it has something that only Messages requests have.
func ParseAs(name string, body []byte) (*Request, error) {
	for api := range Other {
		if name != api.String() {
			continue
		}
		r, err := Parse(api, body)
		if err == nil && !r.body.Get(promptFields[api]).Present() {
			return nil, fmt.Errorf("a request of the API %s needs %q", name, promptFields[api])
		}
		return r, err
	}
	if name != "" {
		return nil, fmt.Errorf("the API %.40q is none of chat, completions, responses, messages and embeddings", name)
	}
	r, err := Parse(Chat, body)
	if err != nil {
		return nil, err
	}
	switch has := func(name string) bool { return r.body.Get(name).Present() }; {
	case has("messages") && looksAnthropic(r.body):
		return Parse(Messages, body)
	case has("messages"):
		return r, nil
	case has("prompt"):
		return Parse(Completion, body)
	case has("input"):
		return Parse(Responses, body)
	}
	return nil, errors.New(`the request has neither "prompt" nor "messages" nor "input"`)
}

func looksAnthropic(body jsonscan.Value) bool {
	for message := range body.Get("messages").Elements() {
		for block := range message.Get("content").Elements() {
			if kind := block.Get("type").Text(); kind == "tool_use" || kind == "tool_result" || block.Get("source").Present() || block.Get("signature").Present() {
				return true
			}
		}
	}
	return body.Get("system").Present() || body.Get("tools").First().Get("input_schema").Present()
}
