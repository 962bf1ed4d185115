// Command tokenizer measures Stoker's tokenizer beside fastokens, on one thread
// and on text that neither has seen: each run loads both afresh.
package main

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json/v2"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/stoker-llm/stoker/bench/internal/measure"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

const python = ".cache/py/bin/python"

func main() {
	flag.String("traces", "", "unused: this part replays no trace")
	compared := flag.String("compare", "qwen3,llama3", "the families to measure beside fastokens")
	alone := flag.String("alone", "gemma3,gptoss,deepseek", "the families to measure alone")
	growth := flag.String("growth", "qwen3", "the family to measure on huge words")
	flag.Parse()
	if err := run(*compared, *alone, *growth); err != nil {
		fmt.Fprintln(os.Stderr, "bench/tokenizer:", err)
		os.Exit(1)
	}
}

func run(compared, alone, growth string) error {
	corpora, err := readCorpora()
	if err != nil {
		return err
	}
	var rows []measure.Row
	for i, families := range []string{compared, alone} {
		for family := range strings.FieldsFuncSeq(families, func(r rune) bool { return r == ',' }) {
			more, err := measureFamily(family, corpora, i == 0)
			if err != nil {
				return fmt.Errorf("%s: %w", family, err)
			}
			rows = append(rows, more...)
		}
	}
	if growth != "" {
		more, err := measureGrowth(growth)
		if err != nil {
			return err
		}
		rows = append(rows, more...)
	}
	return measure.Report("tokenizer", rows)
}

// A result is one side's work on one corpus.
type result struct {
	Seconds float64 `json:"seconds"`
	Digest  string  `json:"digest"`
}

func folder(family string) string { return filepath.Join(".cache", "tokenizers", family) }

func measureFamily(family string, corpora []corpus, withPeer bool) (rows []measure.Row, err error) {
	var load, memory measure.Samples
	ours, peer := make([]measure.Samples, len(corpora)), make([]measure.Samples, len(corpora))
	for range measure.Runs {
		debug.FreeOSMemory() // Each load and each run starts with nothing to collect or to return.
		heap, start := measure.LiveHeap(), measure.CPU()
		t, err := tokenizer.Load(os.DirFS(folder(family)))
		if err != nil {
			return nil, err
		}
		load = append(load, (measure.CPU() - start).Seconds())
		debug.FreeOSMemory()
		memory = append(memory, (measure.LiveHeap()-heap)/1e6)
		results := runOurs(t, corpora)
		for i, c := range corpora {
			ours[i] = append(ours[i], float64(c.bytes)/1e6/results[i].Seconds)
		}
		if !withPeer {
			continue
		}
		theirs, err := runPeer(family, corpora)
		if err != nil {
			return nil, err
		}
		for i, c := range corpora {
			if theirs[i].Digest != results[i].Digest {
				return nil, fmt.Errorf("our ids differ from fastokens' on %s", c.name)
			}
			peer[i] = append(peer[i], float64(c.bytes)/1e6/theirs[i].Seconds)
		}
	}
	for i, c := range corpora {
		row := measure.Alone(family+", "+c.name, "MB/s", ours[i])
		if withPeer {
			row = measure.Rate(row.Name, row.Unit, ours[i], peer[i], 1.2)
		}
		rows = append(rows, row)
	}
	return append(rows, measure.Alone(family+", load", "CPU s", load), measure.Alone(family+", heap", "MB", memory)), nil
}

func runOurs(t *tokenizer.Tokenizer, corpora []corpus) []result {
	results := make([]result, len(corpora))
	var ids []uint32
	for i, c := range corpora {
		timed := make([][]byte, len(c.Timed))
		for i, text := range c.Timed {
			timed[i] = []byte(text)
		}
		runtime.GC()
		for _, text := range c.Warm {
			ids = t.Append(ids[:0], []byte(text))
		}
		start := measure.CPU()
		for _, text := range timed {
			ids = t.Append(ids[:0], text)
		}
		results[i].Seconds = (measure.CPU() - start).Seconds()
	}
	for i, c := range corpora {
		digest := sha256.New()
		for _, text := range c.Timed {
			ids = t.Append(ids[:0], []byte(text))
			_ = binary.Write(digest, binary.LittleEndian, ids) // A hash takes every write.
		}
		results[i].Digest = hex.EncodeToString(digest.Sum(nil))
	}
	return results
}

func runPeer(family string, corpora []corpus) (results []result, err error) {
	input, err := json.Marshal(corpora)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(python, "-X", "utf8", "bench/tokenizer/peer.py", filepath.Join(folder(family), "tokenizer.json"))
	cmd.Env = append(os.Environ(), "FASTOKENS_BPE_THREADS=1", "RAYON_NUM_THREADS=1")
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("running fastokens: %w", err)
	}
	err = json.Unmarshal(output, &results)
	return results, err
}
