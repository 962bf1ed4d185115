package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

// measureGrowth times the worst inputs, single huge words, at two sizes. The speed should not fall with size.
func measureGrowth(family string) (rows []measure.Row, err error) {
	t, err := tokenizer.Load(os.DirFS(folder(family)))
	if err != nil {
		return nil, err
	}
	const largest = 30e6
	letters, rng := make([]byte, largest), rand.New(rand.NewPCG(1, 1))
	for i := range letters {
		letters[i] = 'a' + byte(rng.IntN(26))
	}
	var ids []uint32
	for _, input := range []struct {
		name string
		text []byte
	}{{"word", letters}, {"run of spaces", bytes.Repeat([]byte(" "), largest)}} {
		for _, size := range []int{largest / 10, largest} {
			var speed measure.Samples
			for range min(measure.Runs, largest/size) { // The largest takes seconds, so it runs once.
				start := measure.CPU()
				ids = t.Append(ids[:0], input.text[:size])
				speed = append(speed, float64(size)/1e6/(measure.CPU()-start).Seconds())
			}
			rows = append(rows, measure.Alone(fmt.Sprintf("%s, one %s of %d MB", family, input.name, size/1e6), "MB/s", speed))
		}
	}
	return rows, nil
}
