package prompt

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/stoker-llm/stoker/internal/prompt/jinja"
)

// A serdeJSON writes JSON with no spaces, as Rust's serde_json does.
type serdeJSON struct {
	bareExponent bool // 1e16, as in its older releases, and not 1e+16
}

func (j serdeJSON) append(dst []byte, v jinja.Value) []byte {
	comma := ""
	switch v := v.(type) {
	case *jinja.List:
		dst = append(dst, '[')
		for _, item := range v.Items {
			dst, comma = j.append(append(dst, comma...), item), ","
		}
		return append(dst, ']')
	case *jinja.Dict:
		dst = append(dst, '{')
		for _, entry := range v.Entries() {
			dst = append(append(append(dst, comma...), Quote(entry.Key)...), ':')
			dst, comma = j.append(dst, entry.Value), ","
		}
		return append(dst, '}')
	case *jinja.Text:
		return append(dst, Quote(v.String())...)
	case float64:
		return j.appendFloat(dst, v)
	}
	text, _ := jinja.AppendJSON(nil, v) // It cannot fail for a null, a boolean or an integer.
	if _, small := v.(int); !small {
		if _, err := strconv.ParseUint(string(text), 10, 64); errors.Is(err, strconv.ErrRange) || text[0] == '-' {
			f, _ := strconv.ParseFloat(string(text), 64)
			return j.appendFloat(dst, f)
		}
	}
	return append(dst, text...)
}

func (j serdeJSON) appendFloat(dst []byte, f float64) []byte {
	switch size := math.Abs(f); {
	case size >= 1e16 || size < 1e-5 && size != 0:
		text := strings.Replace(strconv.FormatFloat(f, 'e', -1, 64), "e-0", "e-", 1)
		if j.bareExponent {
			text = strings.Replace(text, "+", "", 1)
		}
		return append(dst, text...)
	case f == math.Trunc(f):
		return strconv.AppendFloat(dst, f, 'f', 1, 64)
	}
	return strconv.AppendFloat(dst, f, 'f', -1, 64)
}

// escapeToASCII turns the output of jinja.AppendJSON into that of json.dumps with its defaults.
func escapeToASCII(text []byte) string {
	first := slices.IndexFunc(text, func(c byte) bool { return c > '~' })
	if first < 0 {
		return string(text)
	}
	out := slices.Clone(text[:first])
	for _, r := range string(text[first:]) {
		if r <= '~' {
			out = append(out, byte(r))
			continue
		}
		for _, unit := range utf16.AppendRune(make([]uint16, 0, 2), r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	return string(out)
}
