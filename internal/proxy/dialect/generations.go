package dialect

import (
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

// generations is the dialect of SGLang's /generate. Its streams are only read, as they never move.
type generations struct{ chunks }

// maxSequences bounds the sequences of one stream whose counts are kept apart.
const maxSequences = 1 << 16

// A sequence holds the latest counts of one prompt or choice of a batch.
type sequence struct{ prompt, cached, output int32 }

// read skips the text, which by default is the whole reply so far. Inside it the quotes of a key would be escaped.
func (generations) read(r *Reader, data string) {
	const key = `"meta_info":`
	e := &r.event
	_, rest, found := strings.Cut(data, key)
	e.Unread, e.Alien, e.Token, e.extras = true, !found, found, found
	if !found {
		return
	}
	u, index := ReadUsage(prompt.Generate, gjson.Parse(rest)), 0
	if _, number, ok := strings.Cut(data, `"index":`); ok {
		index = int(gjson.Parse(number).Int())
	}
	if u.Prompt < 0 || u.Output < 0 || index < 0 || index >= maxSequences {
		return
	}
	if r.sequences == nil {
		r.usage = Counted(0, 0)
	}
	r.sequences = append(r.sequences, make([]sequence, max(index+1-len(r.sequences), 0))...)
	was, now := &r.sequences[index], sequence{int32(u.Prompt), int32(max(u.Cached, 0)), int32(u.Output)}
	r.usage.add(int(now.prompt-was.prompt), int(now.cached-was.cached), int(now.output-was.output), u.Cached >= 0)
	*was, e.Usage = now, &r.usage
}

func (u *Usage) add(promptTokens, cached, output int, hasCached bool) {
	u.Prompt, u.Output = u.Prompt+promptTokens, u.Output+output
	if hasCached {
		u.Cached = max(u.Cached, 0) + cached
	}
}

// FindUsage reads the counts of an unstreamed reply, or of as much of its start as is given. SGLang's
// own routes have them in meta_info, with a reply for each prompt of a batch, and Cohere's in meta.
func FindUsage(api prompt.API, reply string) Usage {
	if strings.HasPrefix(reply, "[") {
		sum := Counted(-1, -1)
		for _, one := range gjson.Parse(reply).ForEach {
			if u := ReadUsage(api, one.Get("meta_info")); u.Prompt >= 0 {
				sum.Prompt, sum.Output = max(sum.Prompt, 0), max(sum.Output, 0)
				sum.add(u.Prompt, u.Cached, max(u.Output, 0), u.Cached >= 0)
			}
		}
		return sum
	}
	paths := []string{"usage", "meta_info", "meta.billed_units"}
	if api < prompt.Other {
		paths = paths[:1]
	}
	for _, path := range paths {
		if usage := gjson.Get(reply, path); usage.IsObject() {
			return ReadUsage(api, usage)
		}
	}
	return Counted(-1, -1)
}

// promptLogprobs are the members of meta_info that only the engine which computed a prompt can fill.
var promptLogprobs = [...]string{"input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs"}

// mendGeneration is Echo.Mend for /generate. Every event that has such a list has it whole.
func (e *Echo) mendGeneration(data string) string {
	if strings.HasPrefix(data, "[{") {
		var replies []string
		for _, one := range gjson.Parse(data).ForEach {
			replies = append(replies, e.mendSequence(one.Raw, int64(len(replies))))
		}
		return "[" + strings.Join(replies, ",") + "]"
	}
	index, _ := strconv.ParseInt(gjson.Get(data, "index").Raw, 10, 64)
	return e.mendSequence(data, index)
}

func (e *Echo) mendSequence(data string, index int64) string {
	for _, name := range promptLogprobs {
		own, given := gjson.Get(data, "meta_info."+name), e.prompts[index].Get(name)
		if own.IsArray() && len(own.Raw) < len(given.Raw) {
			data = set(data, "meta_info."+name, given.Raw)
		}
	}
	return data
}
