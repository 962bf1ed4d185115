package workload

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	// maxRows bounds the rows of a table that are held, each in about 300 bytes. Azure's traces of a week have over 16 million.
	maxRows = 4_000_000
	// The header is among a table's first maxTitleLines.
	maxTitleLines = 20
)

// A layout says what a table's header has named. Columns count from 0, and are -1 if absent.
type layout struct {
	names                      []string
	time, input, output, model int
	// unit is the milliseconds in 1 of a time that is a number, or 0 if the header does not tell.
	unit float64
	// dated says that the times so far were dates, and counted that they were numbers.
	dated, counted bool
}

// plain leaves the letters and digits of a column's name, in lower case.
func plain(name string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, name)
}

// newLayout knows the columns of Azure's traces, BurstGPT and Vidur, and some plain names. It returns nil if these are no header.
func newLayout(names []string) (*layout, error) {
	var err error
	find := func(known ...string) int {
		is := func(name string) bool { return slices.Contains(known, plain(name)) }
		i := slices.IndexFunc(names, is)
		if again := slices.IndexFunc(names[i+1:], is); again >= 0 {
			err = fmt.Errorf("the columns %.40q and %.40q mean the same; remove one", names[i], names[i+1+again])
		}
		return i
	}
	l := &layout{
		names: names, model: find("model"),
		time:   find("timestamp", "timestampms", "timestamps", "arrivedat"),
		input:  find("contexttokens", "requesttokens", "numprefilltokens", "inputlength", "inputtokens", "prompttokens"),
		output: find("generatedtokens", "responsetokens", "numdecodetokens", "outputlength", "outputtokens", "completiontokens"),
	}
	switch {
	case l.input < 0 && l.output < 0:
		return nil, nil
	case l.time < 0:
		return nil, errors.New("no column has the time of arrival; name it timestamp_s or timestamp_ms, or timestamp if it has dates")
	case l.input < 0:
		return nil, errors.New("no column has the prompt's length; name it input_length")
	case l.output < 0:
		return nil, errors.New("no column has the reply's length; name it output_length")
	case find("hashids", "blockhashids") >= 0:
		return nil, errors.New("ids of blocks are read only from JSON lines; convert the file, or remove their column to replay it with no sharing")
	}
	switch name := names[l.time]; {
	case plain(name) == "timestampms":
		l.unit = 1
	case strings.EqualFold(strings.TrimSpace(name), "timestamps"): // A plural, and no unit.
	case plain(name) != "timestamp" || plain(names[l.input]) == "requesttokens":
		l.unit = 1000
	}
	return l, err
}

// findHeader reads up to the header, and returns its line's number and the sign between its columns.
func findHeader(r *bufio.Reader) (l *layout, number int, separator rune, err error) {
	var first string
	for number = 1; number <= maxTitleLines; number++ {
		text, readErr := r.ReadSlice('\n')
		first = cmp.Or(first, strings.TrimSpace(string(text)))
		for _, separator := range ",;\t|" {
			names, _ := newRows(strings.NewReader(string(text)), separator).Read()
			if len(names) < 2 {
				continue
			}
			if l, err = newLayout(names); err != nil {
				return nil, 0, 0, fmt.Errorf("line %d: %w", number, err)
			} else if l != nil {
				return l, number, separator, nil
			}
		}
		if errors.Is(readErr, io.EOF) || errors.Is(readErr, bufio.ErrBufferFull) {
			break
		} else if readErr != nil {
			return nil, 0, 0, fmt.Errorf("line %d: %w", number, readErr)
		}
	}
	return nil, 0, 0, fmt.Errorf("it starts with %.60q, so it is neither JSON lines nor CSV with a header such as TIMESTAMP,ContextTokens,GeneratedTokens or timestamp_ms,input_length,output_length", first)
}

func newRows(r io.Reader, separator rune) *csv.Reader {
	rows := csv.NewReader(r)
	rows.Comma, rows.FieldsPerRecord, rows.TrimLeadingSpace = separator, -1, separator != '\t'
	return rows
}

// readTable reads CSV, which has times and lengths and nothing on sharing. It also counts each model's requests.
func (s *Source) readTable(r *bufio.Reader, c choice) (lines []line, models map[string]int, err error) {
	l, header, separator, err := findHeader(r)
	if err != nil {
		return nil, nil, err
	}
	limited := &io.LimitedReader{R: r, N: maxLineBytes}
	rows, empty, pruneAt := newRows(limited, separator), 0, 2*c.first
	models = map[string]int{}
	for ; ; limited.N = maxLineBytes {
		row, err := rows.Read()
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			return nil, nil, fmt.Errorf("line %d: %w", header+bad.StartLine, bad.Err)
		} else if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, nil, err
		}
		number, _ := rows.FieldPos(0)
		if limited.N == 0 {
			return nil, nil, fmt.Errorf("line %d: longer than %d MiB", header+number, maxLineBytes>>20)
		}
		// Joined files repeat the header.
		if blank(row) || len(row) > l.input && plain(row[l.input]) == plain(l.names[l.input]) {
			continue
		}
		parsed, err := l.parse(row)
		parsed.number = header + number
		switch {
		case err != nil:
			return nil, nil, fmt.Errorf("line %d: %w", parsed.number, err)
		case parsed.InputTokens == 0:
			empty++
			continue
		case len(lines) == maxRows:
			return nil, nil, fmt.Errorf("it has over %s requests; take its first ones with a --requests of at most %s", comma(maxRows), comma(maxRows/4))
		}
		models[parsed.model]++
		if lines = append(lines, parsed); len(lines) == pruneAt {
			lines = earliest(lines, c.first)
			pruneAt = 2 * len(lines)
		}
	}
	if empty > 0 {
		s.note("%s rows have no prompt, as failed requests do in BurstGPT, and are left out.", comma(empty))
	}
	if slices.ContainsFunc(l.names, func(name string) bool { return plain(name) == "numimages" }) {
		s.note("Prompts have the length in ContextTokens. The time to encode their images is not simulated.")
	}
	return lines, models, nil
}

func blank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" })
}

// earliest keeps the first n lines of each model.
func earliest(lines []line, n int) []line {
	sortLines(lines)
	kept := map[string]int{}
	return slices.DeleteFunc(lines, func(l line) bool { kept[l.model]++; return kept[l.model] > n })
}

func (l *layout) parse(row []string) (parsed line, err error) {
	if len(row) <= max(l.time, l.input, l.output, l.model) || len(row) > len(l.names) && !blank(row[len(l.names):]) {
		return line{}, fmt.Errorf("the header has %d columns, and this row, which starts with %.20q, has %d", len(l.names), row[0], len(row))
	}
	var errs [3]error
	parsed.millis, errs[0] = l.arrival(strings.TrimSpace(row[l.time]))
	parsed.InputTokens, errs[1] = l.length(row, l.input)
	parsed.OutputTokens, errs[2] = l.length(row, l.output)
	parsed.OutputTokens, parsed.TokensPerID = max(parsed.OutputTokens, 1), max(mooncakeTokensPerID, parsed.InputTokens)
	if l.model >= 0 {
		parsed.model = strings.Clone(strings.TrimSpace(row[l.model]))
	}
	return parsed, cmp.Or(errs[:]...)
}

// thousands matches a number whose point may be a European mark for thousands.
var thousands = regexp.MustCompile(`^\d{1,3}\.\d{3}$`)

func (l *layout) length(row []string, column int) (int, error) {
	name, text := fmt.Sprintf("%.40s", strings.TrimSpace(l.names[column])), strings.TrimSpace(row[column])
	x, err := strconv.ParseFloat(text, 64)
	if err != nil || strings.Contains(text, ".") && thousands.MatchString(text) {
		return 0, fmt.Errorf("%s is %.40q; write a whole number in digits alone", name, text)
	}
	return whole(name, x, 0, maxTokens)
}

// Dates may have a fraction of a second. Those with no zone are in UTC.
var dateLayouts = []string{"2006-01-02 15:04:05", "2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05Z0700", "2006-01-02 15:04:05Z07", "2006-01-02 15:04:05 UTC"}

// arrival returns a time in milliseconds.
func (l *layout) arrival(text string) (float64, error) {
	name := strings.TrimSpace(l.names[l.time])
	if x, err := strconv.ParseFloat(text, 64); err == nil && !math.IsNaN(x) && !math.IsInf(x*l.unit, 0) && !math.IsInf(x, 0) {
		l.counted = true
		switch {
		case l.dated:
			return 0, fmt.Errorf("%.40s is the number %.40s, but earlier rows have dates", name, text)
		case l.unit == 0:
			return 0, fmt.Errorf("%.40s is %.40s, which may be seconds or milliseconds; name the column timestamp_s or timestamp_ms", name, text)
		}
		return x * l.unit, nil
	}
	for _, form := range dateLayouts {
		if date, err := time.Parse(form, spaced(text)); err == nil && !l.counted {
			l.dated = true
			return float64(date.UnixMicro()) / 1000, nil
		}
	}
	if l.counted {
		return 0, fmt.Errorf("%.40s is %.40q, not a number such as 12.5, as in earlier rows", name, text)
	}
	return 0, fmt.Errorf("%.40s is %.40q, neither a date such as 2024-05-10 18:17:03.98 nor a number such as 12.5", name, text)
}

// spaced puts a space for the T between a date and its time.
func spaced(date string) string {
	if len(date) > 10 && date[10] == 'T' {
		return date[:10] + " " + date[11:]
	}
	return date
}
