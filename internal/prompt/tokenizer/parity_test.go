package tokenizer

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

var (
	loadedFamilies    sync.Map
	underRaceDetector bool
)

func skipUnderRaceDetector(tb testing.TB) {
	tb.Helper()
	if underRaceDetector {
		tb.Skip("TestAllWithoutRaceDetector runs this")
	}
}

// family returns a real tokenizer, loading each only once.
func family(tb testing.TB, name string) *Tokenizer {
	tb.Helper()
	skipUnderRaceDetector(tb)
	if t, ok := loadedFamilies.Load(name); ok {
		return t.(*Tokenizer)
	}
	t, err := loadFamily(tb, name)
	if err != nil {
		tb.Fatal(err)
	}
	loadedFamilies.Store(name, t)
	return t
}

type parityJob struct {
	name  string
	ours  *Tokenizer
	Dir   string   `json:"dir"`
	Texts []string `json:"texts"`
}

func TestIDsEqualAutoTokenizer(t *testing.T) {
	skipUnderRaceDetector(t)
	t.Parallel()
	var jobs []parityJob
	for i, name := range testenv.Families {
		ours := family(t, name)
		jobs = append(jobs, parityJob{name, ours, testenv.Tokenizer(t, name), mixedTexts(uint64(i), 320, addedContents(ours))})
	}
	jobs = append(jobs, rankedJobs(t)...)
	for i, s := range smalls {
		dir, ours := t.TempDir(), s.load(t)
		if err := os.CopyFS(dir, s.files()); err != nil {
			t.Fatal(err)
		}
		jobs = append(jobs, parityJob{s.name, ours, dir, append(mixedTexts(uint64(i), 80, addedContents(ours)), s.text)})
	}
	answers := askPython(t, jobs)
	for _, job := range jobs {
		var want struct {
			Plain   [][]uint32 `json:"plain"`
			Special [][]uint32 `json:"special"`
		}
		if err := json.UnmarshalDecode(answers, &want); err != nil {
			t.Fatal(err)
		}
		t.Run(job.name, func(t *testing.T) {
			before, after := job.ours.Specials()
			for i, text := range job.Texts {
				checkIDs(t, job.ours, text, job.ours.Append(nil, []byte(text)), want.Plain[i])
			}
			for i, ids := range want.Special {
				checkIDs(t, job.ours, job.Texts[i], slices.Concat(before, want.Plain[i], after), ids)
			}
		})
	}
}

// askPython runs all the jobs in one process.
func askPython(t *testing.T, jobs []parityJob) *jsontext.Decoder {
	var input, log bytes.Buffer
	for _, job := range jobs {
		if err := json.MarshalWrite(&input, job); err != nil {
			t.Fatal(err)
		}
		input.WriteByte('\n')
	}
	cmd := exec.CommandContext(t.Context(), testenv.Python(t), "-X", "utf8", "testdata/reference.py")
	cmd.Env = append(os.Environ(), "TOKENIZERS_PARALLELISM=false")
	cmd.Stdin, cmd.Stderr = &input, &log
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &log)
	}
	return jsontext.NewDecoder(bytes.NewReader(output))
}

// checkIDs stops the test at the first difference, and shows the tokens round it.
func checkIDs(t *testing.T, tok *Tokenizer, text string, got, want []uint32) {
	t.Helper()
	if slices.Equal(got, want) {
		return
	}
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	got, want = got[max(i-2, 0):min(i+5, len(got))], want[max(i-2, 0):min(i+5, len(want))]
	t.Fatalf("%+.200q differs at token %d:\n got %v %+q\nwant %v %+q", text, i, got, pieces(tok, got), want, pieces(tok, want))
}

func pieces(t *Tokenizer, ids []uint32) (texts []string) {
	for _, id := range ids {
		texts = append(texts, string(t.AppendText(nil, []uint32{id})))
	}
	return texts
}
