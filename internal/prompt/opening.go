package prompt

import (
	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// An Opening is what tells a request's conversation from others.
type Opening struct {
	// Hash is the same for every turn of a chat, however its client writes the JSON. Routers of different releases must agree on it.
	Hash uint64
	// Answered says that the chat has had a reply.
	Answered bool
	// Grows says that the prompt is plain text or tokens, in which nothing marks the end of the first turn. Hash is then of all of it.
	Grows bool
}

// Opening reads what the user said before the first reply, and the fields that name the user or the
// session. It leaves out the system prompt and the tools, which clients change from turn to turn.
func (r *Request) Opening() Opening {
	var o Opening
	h, body := xxh3.New(), r.body
	turns := body.Get("messages")
	if !turns.Present() && r.API != Embeddings {
		turns = body.Get("input")
	}
	asked := false
	if turns.Kind() == jsonscan.String {
		asked = true
		writeContent(h, turns)
	}
	for message := range turns.Elements() {
		switch message.Get("role").Text() {
		case "user":
			asked = true
			writeContent(h, message.Get("content"))
		case "system", "developer":
		default: // A greeting may come before the user has spoken.
			o.Answered = asked
		}
		if o.Answered {
			break
		}
	}
	switch {
	case asked:
	case r.prompt.Present() && r.API != Embeddings:
		o.Grows = true
		_, _ = h.WriteString(r.prompt.Raw())
	default:
		return Opening{Hash: r.Fingerprint(0)}
	}
	for _, id := range [...]jsonscan.Value{body.Get("user"), body.Get("safety_identifier"), body.Get("prompt_cache_key"), body.Get("metadata").Get("user_id")} {
		_, _ = h.WriteString("\x00" + id.Text())
	}
	o.Hash = h.Sum64()
	return o
}

// writeContent writes a message's text without its white space, so that parts and the string that joins them are alike.
func writeContent(h *xxh3.Hasher, content jsonscan.Value) {
	writeText(h, content)
	for part := range content.Elements() {
		writeText(h, part.Get("text"))
		// Many conversations differ only in a picture or a file.
		for _, name := range [...]string{"image_url", "video_url", "audio_url", "input_audio", "source", "file", "file_data", "file_id"} {
			media := part.Get(name)
			writeText(h, media)
			for _, inner := range [...]string{"url", "data", "file_data", "file_id"} {
				writeText(h, media.Get(inner))
			}
		}
	}
}

func writeText(h *xxh3.Hasher, v jsonscan.Value) {
	var room [512]byte
	kept := room[:0]
	for _, b := range []byte(v.Text()) {
		if b > ' ' {
			kept = append(kept, b)
		}
		if len(kept) == len(room) {
			_, _ = h.Write(kept)
			kept = kept[:0]
		}
	}
	_, _ = h.Write(kept)
}
