package workload

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

const (
	mooncakeTokensPerID = 512
	maxTokens           = 1 << 24 // in a prompt or an output
	maxLineBytes        = 64 << 20
	maxSpan             = 50 * 365 * 24 * time.Hour
)

// Open reads the trace in a file, or on standard input if path is "-".
func Open(path string) (Trace, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		if file, err = os.Open(path); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	t, err := Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// Read reads a trace in Mooncake's format, plain or gzipped: JSON lines with
// timestamp (ms), input_length, output_length, hash_ids and, if an id does not
// stand for 512 tokens, tokens_per_id. The result is never empty, and does not
// depend on the order of the lines. An error names the line and the cause.
func Read(r io.Reader) (Trace, error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		var err error
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, fmt.Errorf("line 1: reading gzip: %w", err)
		}
	}
	scanner := bufio.NewScanner(textfile.NewReader(r))
	scanner.Buffer(make([]byte, 1<<16), maxLineBytes)
	var lines []line
	number := 1
	for ; scanner.Scan(); number++ {
		text := bytes.Trim(scanner.Bytes(), " \t\r\ufeff") // Joined files have a mark at each seam.
		if len(text) == 0 {
			continue
		}
		l, err := parseLine(text)
		if err != nil {
			// A failed read cuts its last line short, and is the better cause.
			return nil, fmt.Errorf("line %d: %w", number, cmp.Or(scanner.Err(), err))
		}
		l.number = number
		lines = append(lines, l)
	}
	if err := scanner.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, fmt.Errorf("line %d: longer than %d MiB", number, maxLineBytes>>20)
	} else if err != nil {
		return nil, fmt.Errorf("line %d: %w", number, err)
	}
	return arrange(lines)
}

type line struct {
	Request
	millis float64
	number int
}

func parseLine(text []byte) (line, error) {
	if !jsontext.Value(text).IsValid(jsontext.AllowInvalidUTF8(true)) {
		_, err := jsontext.NewDecoder(bytes.NewReader(text), jsontext.AllowInvalidUTF8(true)).ReadValue()
		return line{}, fmt.Errorf("not one JSON object: %w", cmp.Or(err, errors.New("text follows the first value")))
	}
	object := gjson.ParseBytes(text)
	if !object.IsObject() {
		return line{}, errors.New("not a JSON object: a trace has one object on each line")
	}
	var (
		l    = line{Request: Request{TokensPerID: mooncakeTokensPerID}}
		errs [5]error
	)
	l.millis, errs[0] = number(object, "timestamp")
	l.InputTokens, errs[1] = count(object, "input_length", 1)
	l.OutputTokens, errs[2] = count(object, "output_length", 0)
	l.OutputTokens = max(l.OutputTokens, 1) // No engine answers with less.
	if object.Get("tokens_per_id").Type != gjson.Null {
		l.TokensPerID, errs[3] = count(object, "tokens_per_id", 1)
	}
	l.IDs, errs[4] = ids(object.Get("hash_ids"))
	if err := cmp.Or(errs[:]...); err != nil {
		return line{}, err
	}
	// A partial last run may have an id or not. No ids at all mean no sharing.
	if whole := l.InputTokens / l.TokensPerID; len(l.IDs) == 0 {
		l.TokensPerID = max(l.TokensPerID, l.InputTokens)
	} else if len(l.IDs) != whole && len(l.IDs) != whole+1 {
		return line{}, fmt.Errorf("hash_ids has %d ids, but input_length %d needs %d of %d tokens each (give another size as tokens_per_id)",
			len(l.IDs), l.InputTokens, idsFor(l.InputTokens, l.TokensPerID), l.TokensPerID)
	}
	l.IDs = l.IDs[:min(len(l.IDs), idsFor(l.InputTokens, l.TokensPerID))]
	return l, nil
}

// number reads a finite number, bare or quoted.
func number(object gjson.Result, name string) (float64, error) {
	field := object.Get(name)
	if !field.Exists() {
		return 0, fmt.Errorf("%s is missing", name)
	}
	x, err := strconv.ParseFloat(cmp.Or(field.Str, field.Raw), 64)
	if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
		return 0, fmt.Errorf("%s is %.40s, not a number", name, field.Raw)
	}
	return x, nil
}

func count(object gjson.Result, name string, least int) (int, error) {
	x, err := number(object, name)
	if err == nil && (x != math.Trunc(x) || x < float64(least) || x > maxTokens) {
		err = fmt.Errorf("%s is %v, not a whole number from %d to %d", name, x, least, maxTokens)
	}
	return int(x), err
}

func ids(list gjson.Result) (ids []uint64, err error) {
	if !list.Exists() {
		return nil, errors.New("hash_ids is missing (write [] for a prompt that shares nothing)")
	}
	if !list.IsArray() {
		return nil, fmt.Errorf("hash_ids is %.40s, not a list", list.Raw)
	}
	for _, item := range list.ForEach {
		text := cmp.Or(item.Str, item.Raw)
		if id, err := strconv.ParseUint(text, 10, 64); err == nil {
			ids = append(ids, id)
		} else if item.Type == gjson.Number && item.Num == math.Trunc(item.Num) && math.Abs(item.Num) < 1<<53 {
			ids = append(ids, uint64(int64(item.Num)))
		} else if item.Type == gjson.String || item.Type == gjson.Number && math.Abs(item.Num) >= 1<<53 {
			ids = append(ids, xxh3.HashString(text))
		} else {
			return nil, fmt.Errorf("hash_ids holds %.40s, not a whole number or a string", item.Raw)
		}
	}
	return ids, nil
}

// arrange sorts the lines, starts time at the first and gives each unnamed tail
// an id of its own.
func arrange(lines []line) (Trace, error) {
	if len(lines) == 0 {
		return nil, errors.New("the trace has no requests")
	}
	// Ties go by contents. Traces number their ids as they first appear, so the
	// last id mostly keeps the order in which the requests were logged.
	last := func(l line) []uint64 { return l.IDs[max(len(l.IDs)-1, 0):] }
	slices.SortFunc(lines, func(a, b line) int {
		if a.millis != b.millis {
			return cmp.Compare(a.millis, b.millis)
		}
		return cmp.Or(slices.Compare(last(a), last(b)), a.InputTokens-b.InputTokens, a.OutputTokens-b.OutputTokens,
			a.TokensPerID-b.TokensPerID, slices.Compare(a.IDs, b.IDs))
	})
	t := make(Trace, len(lines))
	for i, l := range lines {
		millis := l.millis - lines[0].millis
		if millis > float64(maxSpan.Milliseconds()) {
			return nil, fmt.Errorf("line %d: timestamp %v is over 50 years after the first; the unit is milliseconds", l.number, l.millis)
		}
		l.Arrival = time.Duration(math.Round(millis*1000)) * time.Microsecond
		if len(l.IDs)*l.TokensPerID < l.InputTokens {
			l.IDs = append(l.IDs, combine(uint64(i), 0))
		}
		t[i] = l.Request
	}
	return t, nil
}
