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
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"
	"golang.org/x/text/runes"
	"golang.org/x/text/transform"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

const (
	mooncakeTokensPerID = 512
	bailianTokensPerID  = 16
	peekBytes           = 1 << 16       // that tell a file's format
	padding             = " \t\r\ufeff" // Joined files have a mark at each seam.
	maxTokens           = 1 << 24       // in a prompt or an output
	maxLineBytes        = 64 << 20
	maxSpan             = 50 * 365 * 24 * time.Hour
)

// Open reads the trace in a file, or on standard input if path is "-".
func Open(path string) (Trace, error) {
	s, err := open(path, choice{})
	return s.Requests, err
}

func open(path string, c choice) (Source, error) {
	file := os.Stdin
	if path != "-" {
		var err error
		if file, err = os.Open(path); err != nil {
			return Source{}, err
		}
		defer file.Close()
	}
	s, err := read(file, c)
	if err != nil {
		return Source{}, fmt.Errorf("%s: %w", path, err)
	}
	return s, nil
}

// Read reads a trace, plain or gzipped, in CSV or in JSON lines: Mooncake's, a
// Recorder's, Bailian's or aiperf's. The result is never empty, and does not depend on
// the order of lines that have a time. An error names the line and the cause.
func Read(r io.Reader) (Trace, error) {
	s, err := read(r, choice{})
	return s.Requests, err
}

func read(r io.Reader, c choice) (s Source, err error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		if r, err = gzip.NewReader(buffered); err != nil {
			return s, fmt.Errorf("line 1: reading gzip: %w", err)
		}
	}
	text := bufio.NewReaderSize(textfile.NewReader(r), peekBytes)
	start, _ := text.Peek(peekBytes)                                         // The next read meets any error again.
	if bytes.ContainsRune(start, '\r') && !bytes.ContainsRune(start, '\n') { // As Excel for the Mac can write.
		text = bufio.NewReaderSize(transform.NewReader(text, returnsAsNewlines), peekBytes)
	}
	start = bytes.TrimLeft(start, padding+"\n")
	var lines []line
	var models map[string]int
	switch err = refuseByName(start); {
	case err != nil:
	case len(start) == 0 || start[0] == '{':
		lines, models, err = readLines(text)
	default:
		lines, models, err = s.readTable(text, c)
	}
	if err == nil {
		lines, err = s.keepModel(lines, models, c)
	}
	if err != nil {
		return s, err
	}
	shares := slices.ContainsFunc(lines, func(l line) bool { return len(l.IDs) > 0 })
	if err := s.joinSessions(lines); err != nil {
		return s, err
	}
	if !slices.ContainsFunc(lines, func(l line) bool { return len(l.IDs) > 0 }) {
		s.note("This trace says nothing of what its prompts share, so every one is taken to be new. It can show load, but not what a cache or its routing gains.")
	} else if !shares {
		s.note("This trace has no hash_ids, so its sessions share nothing with each other.")
	}
	s.Requests, err = arrange(lines)
	if err != nil {
		return s, err
	}
	if s.takeFleet(lines); s.BlockSize > 0 {
		findReplies(s.Requests, lines)
	}
	return s, nil
}

var returnsAsNewlines = runes.Map(func(r rune) rune {
	if r == '\r' {
		return '\n'
	}
	return r
})

var errShareGPT = errors.New("this is ShareGPT's format, which has texts but no times of arrival or counts of tokens; send it through serve --record with a load tool, and use that recording")

// refuseByName knows by their start the files that people take for traces.
func refuseByName(start []byte) error {
	has := func(prefix string) bool { return bytes.HasPrefix(start, []byte(prefix)) }
	switch {
	case has("[") && bytes.Contains(start, []byte(`"conversations"`)):
		return errShareGPT
	case has("["):
		return errors.New("this is one JSON array, but a trace has one object on each line; jq -c '.[]' converts it")
	case has("version https://git-lfs"):
		return errors.New("this is a pointer of Git LFS, and not the trace itself; git lfs pull fetches that")
	case has("PAR1"), has("PK\x03\x04"):
		return errors.New("this is a Parquet, ZIP or Excel file; save it as CSV or as JSON lines")
	}
	return nil
}

// readLines reads JSON lines, and counts each model's requests.
func readLines(r io.Reader) (lines []line, models map[string]int, err error) {
	scanner := bufio.NewScanner(r)
	scanner.Buffer(make([]byte, 1<<16), maxLineBytes)
	number, models := 1, map[string]int{}
	for ; scanner.Scan(); number++ {
		text := bytes.Trim(scanner.Bytes(), padding)
		if len(text) == 0 {
			continue
		}
		l, err := parseLine(text)
		if err != nil {
			// A failed read cuts its last line short, and is the better cause.
			return nil, nil, fmt.Errorf("line %d: %w", number, cmp.Or(scanner.Err(), err))
		}
		l.number = number
		models[l.model]++
		lines = append(lines, l)
	}
	if err := scanner.Err(); errors.Is(err, bufio.ErrTooLong) {
		return nil, nil, fmt.Errorf("line %d: longer than %d MiB", number, maxLineBytes>>20)
	} else if err != nil {
		return nil, nil, fmt.Errorf("line %d: %w", number, err)
	}
	return lines, models, nil
}

// A line is a request as its file gives it. Its strings are copies, so that it does not keep the file's text.
type line struct {
	Request
	millis float64
	number int
	model  string
	// These are nil in formats that lack them.
	*turn
	*recorded
}

func parseLine(text []byte) (line, error) {
	if !jsontext.Value(text).IsValid(jsontext.AllowInvalidUTF8(true)) {
		_, err := jsontext.NewDecoder(bytes.NewReader(text), jsontext.AllowInvalidUTF8(true)).ReadValue()
		if string(text) == "{" {
			err = errors.New("the object goes on over several lines; jq -c . puts each on one")
		}
		return line{}, fmt.Errorf("not one JSON object: %w", cmp.Or(err, errors.New("text follows the first value")))
	}
	value := gjson.ParseBytes(text)
	if !value.IsObject() {
		return line{}, errors.New("not a JSON object: a trace has one object on each line")
	}
	object := fields(value.Map())
	switch {
	case object.has("input_length"):
	case object.has("conversations"):
		return line{}, errShareGPT
	case object.has("text_input") || object.has("messages") || object.has("turns") || object.has("payload"):
		return line{}, errors.New("this is aiperf's format with texts, but a trace needs input_length, in tokens; send it through serve --record, and use that recording")
	}
	var (
		l    = line{Request: Request{TokensPerID: mooncakeTokensPerID}, model: strings.Clone(object["model"].Str)}
		errs [6]error
	)
	l.millis, errs[0] = number(object, "timestamp")
	l.InputTokens, errs[1] = count(object, "input_length", 1)
	l.OutputTokens, errs[2] = count(object, "output_length", 0)
	l.OutputTokens = max(l.OutputTokens, 1) // No engine answers with less.
	l.IDs, errs[3] = ids(object["hash_ids"])
	l.recorded, errs[4] = parseRecorded(object)
	switch {
	case object.has("chat_id") && (object.has("parent_chat_id") || object.has("turn")): // Bailian's
		l.turn = &turn{chat: object.id("chat_id"), parent: object.id("parent_chat_id")}
		l.millis, l.TokensPerID = 1000*l.millis, bailianTokensPerID
	case object.id("session_id") != "": // aiperf's
		l.turn = &turn{session: object.id("session_id"), untimed: !object.has("timestamp")}
		if l.untimed {
			l.Think, errs[0] = delay(object)
		}
		if !object.has("hash_ids") {
			errs[3] = nil
		}
	}
	if object.has("tokens_per_id") {
		l.TokensPerID, errs[5] = count(object, "tokens_per_id", 1)
	}
	if err := cmp.Or(errs[:]...); err != nil {
		return line{}, err
	}
	// A partial last run may have an id or not. No ids at all mean no sharing.
	if whole := l.InputTokens / l.TokensPerID; len(l.IDs) == 0 {
		l.TokensPerID = max(l.TokensPerID, l.InputTokens)
	} else if len(l.IDs) != whole && len(l.IDs) != whole+1 {
		return line{}, fmt.Errorf("hash_ids has %d ids, but input_length %d needs %d of %d tokens each (give another size as tokens_per_id, and check that timestamp is in milliseconds)",
			len(l.IDs), l.InputTokens, idsFor(l.InputTokens, l.TokensPerID), l.TokensPerID)
	}
	l.IDs = l.IDs[:min(len(l.IDs), idsFor(l.InputTokens, l.TokensPerID))]
	return l, nil
}

// fields are those of one line.
type fields map[string]gjson.Result

func (f fields) has(name string) bool { return f[name].Type != gjson.Null }

// id returns a number or a string as text.
func (f fields) id(name string) string {
	if field := f[name]; field.Type == gjson.Number && math.Abs(field.Num) < 1<<53 {
		return strconv.FormatFloat(field.Num, 'f', -1, 64)
	}
	return strings.Clone(f[name].String())
}

// delay reads the milliseconds that aiperf waits after a reply, which are none by default.
func delay(object fields) (time.Duration, error) {
	if !object.has("delay") {
		return 0, nil
	}
	millis, err := number(object, "delay")
	if err == nil && (millis < 0 || millis > float64(maxSpan.Milliseconds())) {
		err = fmt.Errorf("delay is %v, not a time to wait in milliseconds", millis)
	}
	return time.Duration(millis * float64(time.Millisecond)), err
}

// number reads a finite number, bare or quoted.
func number(object fields, name string) (float64, error) {
	field := object[name]
	if !field.Exists() {
		return 0, fmt.Errorf("%s is missing", name)
	}
	x, err := strconv.ParseFloat(cmp.Or(field.Str, field.Raw), 64)
	if err != nil || math.IsNaN(x) || math.IsInf(x, 0) {
		return 0, fmt.Errorf("%s is %.40s, not a number", name, field.Raw)
	}
	return x, nil
}

func count(object fields, name string, least int) (int, error) {
	x, err := number(object, name)
	if err != nil {
		return 0, err
	}
	return whole(name, x, least, maxTokens)
}

func whole(name string, x float64, least, most int) (int, error) {
	if x != math.Trunc(x) || x < float64(least) || x > float64(most) {
		return 0, fmt.Errorf("%s is %v, not a whole number from %d to %d", name, x, least, most)
	}
	return int(x), nil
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

func sortLines(lines []line) {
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
}

// arrange sorts the lines, starts time at the first and gives each unnamed tail
// an id of its own. The trace's requests are then in the order of the lines.
func arrange(lines []line) (Trace, error) {
	if len(lines) == 0 {
		return nil, errors.New("the trace has no requests")
	}
	sortLines(lines)
	linkChats(lines)
	t := make(Trace, len(lines))
	for i, l := range lines {
		millis := l.millis - lines[0].millis
		if !(millis <= float64(maxSpan.Milliseconds())) {
			return nil, fmt.Errorf("line %d: timestamp %v is over 50 years after the first, in milliseconds", l.number, l.millis)
		}
		l.Arrival = time.Duration(math.Round(millis*1000)) * time.Microsecond
		if len(l.IDs)*l.TokensPerID < l.InputTokens {
			l.IDs = append(l.IDs, combine(uint64(i), 0))
		}
		t[i] = l.Request
	}
	return t, nil
}
