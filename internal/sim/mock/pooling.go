package mock

import (
	"cmp"
	"encoding/binary"
	"encoding/json/jsontext"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/prompt"
)

const embeddingSize = 32

// embed returns a unit vector that is the sum of a random one for each token, so
// that texts with words in common are close.
func embed(tokens []uint32) []float32 {
	var sum [embeddingSize]float64
	for _, token := range tokens {
		signs := rand.NewPCG(uint64(token), hashBase).Uint64()
		for i := range sum {
			sum[i] += float64(signs>>i&1) - 0.5
		}
	}
	length := 0.0
	for _, x := range sum {
		length = math.Hypot(length, x)
	}
	vector := make([]float32, embeddingSize)
	for i, x := range sum {
		vector[i] = float32(x / cmp.Or(length, 1))
	}
	return vector
}

// similarity is from 0 to 1.
func similarity(a, b []uint32) float64 {
	dot, other := 0.0, embed(b)
	for i, x := range embed(a) {
		dot += float64(x * other[i])
	}
	return min(max((1+dot)/2, 0), 1)
}

// embeddings costs a prefill, and fills the cache as generating would.
func (s *Server) embeddings(c *call) error {
	j, err := s.newJob(c, prompt.Embeddings, "embd-", "input")
	if err != nil {
		return err
	}
	prompts, err := s.prompts(j, "input")
	if err != nil {
		return err
	}
	j.limit = 1
	if err := s.add(j, prompts...); err != nil {
		return err
	}
	return s.run(j, func() any {
		var data []object
		for i, tokens := range prompts {
			var vector any = embed(tokens)
			if c.fields["encoding_format"].Str == "base64" {
				vector, _ = binary.Append(nil, binary.LittleEndian, vector) // Floats always encode.
			}
			data = append(data, object{"index": i, "object": "embedding", "embedding": vector})
		}
		return object{"id": j.id, "object": "list", "created": j.created, "model": j.model, "data": data, "usage": poolingUsage(prompts)}
	}, nil)
}

func poolingUsage(prompts [][]uint32) object {
	n := 0
	for _, tokens := range prompts {
		n += len(tokens)
	}
	return object{"prompt_tokens": n, "total_tokens": n}
}

// pairs scores one query against each document, or each against its own.
func (s *Server) pairs(j *job, queryField, documentField string) (scores []float64, usage object, err error) {
	if err := j.require(queryField, documentField); err != nil {
		return nil, nil, err
	}
	queries, err := s.prompts(j, queryField)
	if err != nil {
		return nil, nil, err
	}
	documents, err := s.prompts(j, documentField)
	if err != nil {
		return nil, nil, err
	}
	if len(queries) != 1 && len(queries) != len(documents) {
		return nil, nil, badRequest("", "Input lengths must be either 1:1, 1:N or N:N")
	}
	for i, document := range documents {
		scores = append(scores, similarity(queries[i%len(queries)], document))
	}
	return scores, poolingUsage(slices.Concat(queries, documents)), nil
}

func (s *Server) score(c *call) error {
	j, err := s.newJob(c, prompt.Other, "score-")
	if err != nil {
		return err
	}
	present := func(names ...string) string {
		return names[max(slices.IndexFunc(names, func(name string) bool { return c.fields[name].Exists() }), 0)]
	}
	scores, usage, err := s.pairs(j, present("queries", "text_1", "data_1"), present("documents", "items", "text_2", "data_2"))
	if err != nil {
		return err
	}
	var data []object
	for i, score := range scores {
		data = append(data, object{"index": i, "object": "score", "score": score})
	}
	return c.reply(object{"id": j.id, "object": "list", "created": j.created, "model": j.model, "data": data, "usage": usage})
}

func (s *Server) rerank(c *call) error {
	j, err := s.newJob(c, prompt.Other, "rerank-")
	if err != nil {
		return err
	}
	scores, usage, err := s.pairs(j, "query", "documents")
	if err != nil {
		return err
	}
	documents := c.fields["documents"].Array()
	if len(documents) != len(scores) || slices.ContainsFunc(documents, func(d gjson.Result) bool { return d.Type != gjson.String }) {
		return invalid("documents", "documents must be a list of texts.")
	}
	var results []object
	for i, score := range scores {
		results = append(results, object{"index": i, "document": object{"text": jsontext.Value(documents[i].Raw)}, "relevance_score": score})
	}
	slices.SortStableFunc(results, func(a, b object) int { return cmp.Compare(scores[b["index"].(int)], scores[a["index"].(int)]) })
	if top := int(c.fields["top_n"].Int()); top > 0 {
		results = results[:min(top, len(results))]
	}
	return c.reply(object{"id": j.id, "model": j.model, "usage": usage, "results": results})
}

// classify gives each input two classes.
func (s *Server) classify(c *call) error {
	j, prompts, err := s.poolingJob(c, "classify-", "input")
	if err != nil {
		return err
	}
	var data []object
	for i, tokens := range prompts {
		p := similarity(tokens, []uint32{0})
		data = append(data, object{"index": i, "label": "LABEL_0", "probs": []float64{p, 1 - p}, "num_classes": 2})
	}
	return c.reply(object{"id": j.id, "object": "list", "created": j.created, "model": j.model, "data": data, "usage": poolingUsage(prompts)})
}

func (s *Server) cohereEmbed(c *call) error {
	j, prompts, err := s.poolingJob(c, "embd-", "texts")
	if err != nil {
		return err
	}
	var vectors [][]float32
	for _, tokens := range prompts {
		vectors = append(vectors, embed(tokens))
	}
	meta := object{"api_version": object{"version": "2"}, "billed_units": object{"input_tokens": poolingUsage(prompts)["prompt_tokens"]}}
	return c.reply(object{"id": j.id, "embeddings": object{"float": vectors}, "meta": meta, "response_type": "embeddings_by_type"})
}

func (s *Server) poolingJob(c *call, idPrefix, field string) (*job, [][]uint32, error) {
	j, err := s.newJob(c, prompt.Other, idPrefix, field)
	if err != nil {
		return nil, nil, err
	}
	prompts, err := s.prompts(j, field)
	return j, prompts, err
}
