package prompt

import (
	"bytes"
	"io"
	"mime/multipart"
	"strings"
	"testing"
)

// FuzzForm holds ParseForm to the forms that package multipart writes and reads, and gives it their text as a body too.
func FuzzForm(f *testing.F) {
	f.Add("m", "RIFF\r\n--other\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nx", true)
	f.Add("", "--edge\r\n\r\n--edge--", false)
	f.Add("a\r\n\r\nb", "--edge", true)
	f.Fuzz(func(t *testing.T, model, file string, modelLast bool) {
		const kind = `Multipart/Form-Data; boundary="edge"`
		if r, err := ParseForm(kind, []byte(file)); err == nil && string(r.AppendWith(nil)) != file {
			t.Fatalf("%q is written again as %q", file, r.AppendWith(nil))
		}
		if strings.Contains(model+" "+file, "--edge") {
			return
		}
		write := func(boundary, model string) []byte {
			var body bytes.Buffer
			form := multipart.NewWriter(&body)
			_ = form.SetBoundary(boundary)
			field := func() { _ = form.WriteField("model", model) }
			if !modelLast {
				field()
			}
			part, _ := form.CreateFormFile("model", "a.wav")
			if _, _ = io.WriteString(part, file); modelLast {
				field()
			}
			_ = form.Close()
			return body.Bytes()
		}
		r, err := ParseForm(kind, write("edge", model))
		if err != nil || r.Model != model {
			t.Fatalf("got %+v, %v", r, err)
		}
		if got := r.AppendWith(nil, Field{"model", `"new"`}); !bytes.Equal(got, write("edge", "new")) {
			t.Fatalf("with another model it is %q", got)
		}
		again, _ := ParseForm("multipart/form-data; boundary=edge2", write("edge2", model))
		other, _ := ParseForm(kind, write("edge", model+"x"))
		if r.Fingerprint(1) != again.Fingerprint(1) || other != nil && r.Fingerprint(1) == other.Fingerprint(1) {
			t.Fatal("the fingerprint must follow the values, and not the boundary")
		}
	})
}

func TestGenerateRoutesThatHaveNoHashes(t *testing.T) {
	image := strings.Repeat("A", 1<<16)
	for body, want := range map[string]int{
		`{"text":"12345678","image_data":"` + image + `"}`: 2 + mediaTokens,
		`{"input_ids":[[1,2],[3]],"session_params":{}}`:    3,
	} {
		if r, _ := Parse(Generate, []byte(body)); !r.opaque || r.opaqueBlocks().Tokens != want {
			t.Errorf("%.50s counts for %d tokens, want %d", body, r.opaqueBlocks().Tokens, want)
		}
	}
	r, _ := Parse(ChatBatch, []byte(`{"messages":[[{"content":[{"image_url":{"url":"`+image+`"}}]}],[{"content":"12345678"}]]}`))
	if got := r.opaqueBlocks().Tokens; got != 2+mediaTokens {
		t.Errorf("a batch of chats counts for %d tokens", got)
	}
	r, _ = Parse(Generate, []byte(`{"text":["a","b"],"cache_salt":["x","y"]}`))
	if field := r.Salted(strings.ToUpper); field.Value != `["X","Y"]` || r.Salt != "X" {
		t.Errorf("the salts are %s, and the first %q", field.Value, r.Salt)
	}
}
