package jsonscan

import (
	"encoding/json"
	"encoding/json/jsontext"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

func toGo(v Value) any {
	switch v.Kind() {
	case Bool:
		return v.True()
	case Number:
		return json.Number(v.Raw())
	case String:
		return v.Text()
	case Array:
		items := []any{}
		for e := range v.Elements() {
			items = append(items, toGo(e))
		}
		return items
	case Object:
		members := map[string]any{}
		for name, member := range v.Members() {
			members[name] = toGo(member)
		}
		return members
	}
	return nil
}

// constants skips what follows a backslash, so that a bad escape stays bad.
var constants = strings.NewReplacer(`\N`, `\N`, `\I`, `\I`, `\-`, `\-`, "NaN", "null", "-Infinity", "null", "Infinity", "null")

// agree holds Parse to encoding/json.
func agree(t *testing.T, text string) {
	t.Helper()
	v, err := Parse(text)
	if err != nil && strings.Contains(err.Error(), "nested") {
		return
	}
	if plain := constants.Replace(text); plain != text { // A constant may stand wherever null may.
		if valid := json.Valid([]byte(plain)); valid != (err == nil) {
			t.Fatalf("Parse(%q): %v, but json.Valid says %v of %q", text, err, valid, plain)
		}
		return
	}
	if valid := json.Valid([]byte(text)); valid != (err == nil) {
		t.Fatalf("Parse(%q): %v, but json.Valid says %v", text, err, valid)
	}
	if err != nil || !utf8.ValidString(text) {
		return
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	var want any
	if err := decoder.Decode(&want); err != nil {
		t.Fatal(err)
	}
	if got := toGo(v); !reflect.DeepEqual(got, want) {
		t.Fatalf("Parse(%q) = %#v, want %#v", text, got, want)
	}
	if v.Kind() != String {
		return
	}
	encoded, escapes := v.Encoded()
	for rest := encoded; rest != ""; {
		r, size := FirstRune(rest)
		least := NoEscapes
		switch {
		case rest[0] != '\\':
		case size == 2 && r != '/':
			least = ShortEscapes
		case r < ' ' || r > '~':
			least = UnicodeEscapes
		default:
			least = AnyEscapes
		}
		if escapes < least {
			t.Fatalf("%s has escapes of level %d, but is marked %d", text, least, escapes)
		}
		rest = rest[size:]
	}
	for i := range min(len(encoded), 300) {
		if b := Boundary(encoded, i); b > i || Decode(encoded[:b])+Decode(encoded[b:]) != want || !utf8.ValidString(encoded[:b]) {
			t.Fatalf("Boundary(%q, %d) = %d splits a character", encoded, i, b)
		}
	}
	chars := []rune(want.(string))
	for i := range min(len(chars), 300) {
		if part := string(chars[i:min(i+3, len(chars))]); !MayContain(encoded, escapes, part) {
			t.Fatalf("MayContain(%q, %q) is false", encoded, part)
		}
	}
	if MayContain(encoded, escapes, "<none>") && !strings.Contains(encoded, "none") && !strings.Contains(want.(string), "none") {
		t.Fatalf("MayContain(%q, <none>) is true", encoded)
	}
	wantLast, _ := utf8.DecodeLastRuneInString(want.(string))
	if last, _ := LastRune(encoded); last != wantLast {
		t.Fatalf("LastRune(%q) = %q, want %q", encoded, last, wantLast)
	}
}

var samples = []string{
	``, ` `, `{}`, `[]`, `[ ]`, `nul`, `true false`, `-`, `-0`, `01`, `1.`, `1.5e+3`, `1e`, `.5`, `NaN`, `[1,]`, `[1 ,2, -3.5 ]`, `[1,"a"]`,
	`[-Infinity,Infinity, NaN]`, `{"7":-Infinity}`, `-NaN`, `Inf`, `Infinity1`, `--Infinity`, `{NaN:1}`, `[1,2`, `[[1],[2,3]]`, `{"a":1,}`, `{"a" 1}`, `{a:1}`, `{"a":1,"a":[null,true],"\u0061b":{}}`, `"\ud83d\ude00\ud83d"`, `"\x"`, `"\u12g4"`,
	"\"a\nb\"", "[\x00]", `"` + strings.Repeat(`some text\n and \"quotes\" and \\ `, 9) + `"`,
}

func FuzzParse(f *testing.F) {
	for _, text := range samples {
		f.Add(text)
	}
	f.Fuzz(agree)
}

// Every kind of stop falls at every offset of a vector, and of a word.
func TestLongStringsEqualTheStandardLibrary(t *testing.T) {
	atoms := []string{
		`\n`, `\t`, `\r`, `\"`, `\\`, `\/`, `\b`, `\u003c`, `\u4f60`, `\ud83d`, `\ude00`, `\\ud83d`, "n", "é", "你", "🙂", "\x7f", "]", "!",
		`"`, `\`, "\n", "\x1f", `\u12`,
	}
	const wellFormed = 19
	random := rand.New(rand.NewPCG(1, 2))
	for i := range 8000 {
		var text strings.Builder
		for range random.IntN(12) {
			text.WriteString(strings.Repeat("x", random.IntN(2)*random.IntN(70)))
			text.WriteString(atoms[random.IntN(wellFormed+i%2*(len(atoms)-wellFormed))])
		}
		quoted := `"` + text.String() + `"`
		if i%3 > 0 {
			quoted = "[" + quoted + `,"` + strings.Repeat("y", random.IntN(40)) + `"]`
		}
		agree(t, quoted)
	}
}

// Runs of backslashes start and end at every offset of a vector, and across two.
func TestDenseEscapesEqualTheStandardLibrary(t *testing.T) {
	atoms := []string{`\\`, `\\`, `\\\\\\`, `\n`, `\t`, `\r`, `\"`, `\/`, "n", "u", "b", "f", "r", "é", `\b`, `\f`, `\u0041`}
	random := rand.New(rand.NewPCG(3, 4))
	for range 4000 {
		var text strings.Builder
		for kinds, size := 1+random.IntN(len(atoms)), random.IntN(200); text.Len() < size; {
			text.WriteString(atoms[random.IntN(kinds)])
		}
		encoded := strings.Repeat("x", random.IntN(33)) + text.String()
		var want string
		if err := json.Unmarshal([]byte(`"`+encoded+`"`), &want); err != nil {
			t.Fatal(err)
		}
		// Nothing is written outside the room that the encoded text would take.
		buffer := []byte("<" + strings.Repeat(">", len(encoded)+40))
		got := AppendDecoded(buffer[:1:1+len(encoded)], encoded)
		if string(got) != "<"+want || string(buffer[1+len(encoded):]) != strings.Repeat(">", 40) {
			t.Fatalf("%s decodes to %q, in %q", encoded, got, buffer)
		}
	}
}

func TestSkipWordsStopsAtTheFirstSpecialByte(t *testing.T) {
	for c := range 256 {
		for at := 1; at < 20; at++ {
			text := []byte(strings.Repeat("a", 40))
			text[at] = byte(c)
			got := skipWords(string(text), 0)
			if special := c < ' ' || c == '"' || c == '\\'; special && got != at || !special && got < 32 {
				t.Fatalf("byte %#x at %d: stopped at %d", c, at, got)
			}
		}
	}
}

func TestAppendUint32s(t *testing.T) {
	for text, want := range map[string][]uint32{
		`[]`: {}, `[ 0 ,17,4294967295 ]`: {0, 17, 4294967295}, `[4294967296]`: nil, `[-1]`: nil, `[1.5]`: nil, `[1,"2"]`: nil, `7`: nil,
	} {
		v, _ := Parse(text)
		if got, ok := v.AppendUint32s(nil); ok != (want != nil) || ok && !slices.Equal(got, want) {
			t.Errorf("%s gives %v, %v; want %v", text, got, ok, want)
		}
	}
}

func TestBounds(t *testing.T) {
	nest := func(n int) string { return strings.Repeat("[", n) + strings.Repeat("]", n) }
	if _, err := Parse(nest(MaxDepth)); err != nil {
		t.Error(err)
	}
	if _, err := Parse(nest(MaxDepth + 1)); err == nil {
		t.Error("no error past the deepest nesting")
	}
	v, err := Parse(`{"many":[` + strings.Repeat(`"",`, 2*maxNodes) + `""],"model":"m"}`)
	if err != nil || !v.Partial() || v.Get("model").Text() != "m" || len(v.doc.nodes) > maxNodes+spareNodes {
		t.Errorf("a text of very many values: error %v, partial %v, model %q", err, v.Partial(), v.Get("model").Text())
	}
}

func BenchmarkParse(b *testing.B) {
	message := `{"role":"user","content":"` + strings.Repeat(`A line of text that has \"quotes\" in it, and then comes to its end.\n`, 57) + `"}`
	text := `{"messages":[` + strings.Repeat(message+",", 99) + message + `]}`
	b.Run("jsonscan", func(b *testing.B) {
		b.SetBytes(int64(len(text)))
		for b.Loop() {
			if _, err := Parse(text); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("jsontext", func(b *testing.B) {
		b.SetBytes(int64(len(text)))
		for value := jsontext.Value(text); b.Loop(); {
			if !value.IsValid(jsontext.AllowDuplicateNames(true)) {
				b.Fatal("invalid")
			}
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	for name, atoms := range map[string][]string{
		"code":    {`\n\t`, `\n\t\t`, `\"`, "if err != nil {", "return ", "x := y[i]", "}"},
		"prose":   {strings.Repeat("Some words. ", 30), `\n\n`},
		"escaped": {`\u0431\u044b\u043b`, `\u043e\u043d`, `\u0438`, " "},
	} {
		random, text := rand.New(rand.NewPCG(5, 6)), new(strings.Builder)
		for text.Len() < 1<<20 {
			text.WriteString(atoms[random.IntN(len(atoms))])
		}
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(text.Len()))
			for decoded := []byte(nil); b.Loop(); {
				decoded = AppendDecoded(decoded[:0], text.String())
			}
		})
	}
}
