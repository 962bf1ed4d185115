package prompt

import (
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// generateMedia are the members that put something other than its text into the prompt of a generate route.
var generateMedia = [...]string{"image_data", "video_data", "audio_data", "features", "content_parts"}

// readGenerate reads SGLang's /generate, or vLLM's /inference/v1/generate, as a completion.
func (r *Request) readGenerate() {
	r.API, r.Stream = Completion, flag(r.body.Get("stream"), false)
	sampling, limit, prompt := firstOf(r.body.Get("sampling_params")), "max_tokens", r.body.Get("token_ids")
	if r.route == Generate {
		if limit, prompt = "max_new_tokens", r.body.Get("input_ids"); !prompt.Present() {
			prompt = r.body.Get("text")
		}
		r.Salt = strings.Clone(firstOf(r.body.Get("cache_salt")).Text())
	}
	r.MaxTokens, r.Choices = count(sampling.Get(limit)), max(count(sampling.Get("n")), 1)
	r.setPrompt(prompt)
	for _, name := range generateMedia {
		r.media = r.media || r.body.Get(name).Present()
	}
	r.opaque = r.media || !prompt.Present() || r.body.Get("session_params").Present()
}

// firstOf reads a member that SGLang takes once for a batch, or once for each of its prompts.
func firstOf(v jsonscan.Value) jsonscan.Value {
	if v.Kind() == jsonscan.Array {
		return v.First()
	}
	return v
}

// opaqueBlocks estimates the length of a prompt that has no hashes.
func (r *Request) opaqueBlocks() Blocks {
	b := Blocks{Method: Bytes}
	switch {
	case r.batch.Present():
		b.Tokens = r.batchTokens()
	case r.prompt.Present():
		b.Tokens = estimateTokens(r.prompt)
	default:
		b.Tokens = textBytes(r.body.Get("messages")) / bytesPerToken
	}
	if r.media {
		b.Tokens, b.images = b.Tokens+mediaTokens, []image{{}}
	}
	return b
}

// textBytes measures chats by their contents, since the bytes of an image say nothing of its tokens.
func textBytes(v jsonscan.Value) (n int) {
	for element := range v.Elements() {
		n += textBytes(element)
	}
	for name, member := range v.Members() {
		switch {
		case name == "content" || name == "text":
			n += textBytes(member)
		case strings.HasSuffix(name, "_url") || name == "input_audio":
			n += mediaTokens * bytesPerToken
		default:
			n += len(member.Raw())
		}
	}
	text, _ := v.Encoded()
	return n + len(text)
}

// Salted changes the request's salt, and returns the field that does so in its body. Each salt of a list stays apart from the others.
func (r *Request) Salted(change func(string) string) Field {
	r.Salt = change(r.Salt)
	list := r.body.Get("cache_salt")
	if r.route != Generate || !list.First().Present() {
		return Field{"cache_salt", Quote(r.Salt)}
	}
	var salts []string
	for salt := range list.Elements() {
		if len(salts) == maxSalts { // The engine refuses a list that is too short.
			break
		}
		salts = append(salts, Quote(change(salt.Text())))
	}
	return Field{"cache_salt", "[" + strings.Join(salts, ",") + "]"}
}

// maxSalts bounds how much Salted adds to a body.
const maxSalts = 1 << 14
