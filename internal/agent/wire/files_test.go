package wire

import (
	"reflect"
	"testing"

	"github.com/stoker-llm/stoker/internal/prompt"
)

func TestAnArchiveIsHeldToItsDigest(t *testing.T) {
	files := prompt.Files{"tokenizer.json": []byte("{}"), "tiktoken.model": {0xff, 0}}
	archive, err := Pack(files)
	if got, unpackErr := Unpack(archive, files.Digest()); err != nil || unpackErr != nil || !reflect.DeepEqual(got, files) {
		t.Errorf("got %v, %v, %v", got, err, unpackErr)
	}
	files["tokenizer.json"] = []byte("[]")
	if _, err := Unpack(archive, files.Digest()); err == nil {
		t.Error("other files passed")
	}
}

func FuzzFiles(f *testing.F) {
	f.Add(FilesQuery{Digest: prompt.Digest{1}, Offset: 300}.Append(nil))
	f.Add((&FilesAnswer{Digest: prompt.Digest{2}, Size: 9, Problem: "none", Piece: []byte("abc")}).Append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		var query, sameQuery FilesQuery
		if query.Decode(data) == nil && (sameQuery.Decode(query.Append(nil)) != nil || sameQuery != query) {
			t.Errorf("%+v became %+v", query, sameQuery)
		}
		var answer, sameAnswer FilesAnswer
		if answer.Decode(data) == nil && (sameAnswer.Decode(answer.Append(nil)) != nil || !reflect.DeepEqual(sameAnswer, answer)) {
			t.Errorf("%+v became %+v", answer, sameAnswer)
		}
	})
}
