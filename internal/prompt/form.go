package prompt

import (
	"errors"
	"fmt"
	"mime"
	"strings"
	"unsafe"

	"github.com/zeebo/xxh3"

	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
)

// maxParts is as many fields and files as the engines take. MaxDisposition bounds the header that names one.
const maxParts, maxDisposition = 2000, 8 << 10

// A form is a multipart body. Package multipart would copy its files, and does not say where a field lies.
type form struct {
	text string
	// modelAt and modelEnd enclose the value of the last field named model. They are 0 if there is none.
	modelAt, modelEnd int
	// digest leaves out the boundary, which a client may choose afresh for each try.
	digest uint64
}

// IsForm reports whether a Content-Type is that of a multipart form.
func IsForm(contentType string) bool {
	const kind = "multipart/form-data"
	return len(contentType) >= len(kind) && strings.EqualFold(contentType[:len(kind)], kind)
}

// ParseForm is Parse for a multipart form, which gives an Other request. Of the
// fields that AppendWith is given, only a model counts, and only if the form has one.
func ParseForm(contentType string, body []byte) (*Request, error) {
	_, parameters, _ := mime.ParseMediaType(contentType)
	if !IsForm(contentType) || parameters["boundary"] == "" {
		return nil, errors.New("the request must be a form, with Content-Type multipart/form-data and a boundary")
	}
	f := &form{text: unsafe.String(unsafe.SliceData(body), len(body))}
	r, delimiter := &Request{API: Other, route: Other, Choices: 1, form: f}, "\r\n--"+parameters["boundary"]
	rest, ok := strings.CutPrefix(f.text, delimiter[2:])
	if !ok {
		_, rest, _ = strings.Cut(f.text, delimiter)
	}
	for parts := 0; !strings.HasPrefix(rest, "--"); parts++ {
		var part string
		if part, rest, ok = strings.Cut(rest, delimiter); !ok {
			return nil, errors.New("malformed form: it does not end with its boundary")
		}
		if parts == maxParts {
			return nil, fmt.Errorf("the form has more than %d parts", maxParts)
		}
		head, value, _ := strings.Cut(part, "\r\n\r\n")
		f.digest = xxh3.HashStringSeed(value, f.digest)
		switch fieldName(head) {
		case "model":
			f.modelEnd = len(f.text) - len(rest) - len(delimiter)
			f.modelAt, r.Model = f.modelEnd-len(value), value
		case "stream":
			r.Stream = isYes(value)
		case extraArguments:
			if extra, _ := jsonscan.Parse(value); isArmed(extra) || extra.Partial() {
				return nil, errors.New("a form may have no transfer fields in " + extraArguments)
			}
		}
	}
	r.Model = strings.Clone(r.Model)
	return r, nil
}

// fieldName returns the name in a part's headers, or "" if the part is a file.
func fieldName(head string) string {
	for line := range strings.SplitSeq(head, "\r\n") {
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, "Content-Disposition") && len(value) <= maxDisposition {
			_, parameters, _ := mime.ParseMediaType(value)
			if _, isFile := parameters["filename"]; !isFile {
				return parameters["name"]
			}
		}
	}
	return ""
}

func (f *form) appendWith(dst []byte, fields []Field) []byte {
	model := f.text[f.modelAt:f.modelEnd]
	for _, field := range fields {
		if value, _ := jsonscan.Parse(field.Value); field.Name == "model" && f.modelEnd > 0 {
			model = value.Text()
		}
	}
	return append(append(append(dst, f.text[:f.modelAt]...), model...), f.text[f.modelEnd:]...)
}
