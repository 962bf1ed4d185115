package picker

import (
	"bytes"
	"testing"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extproc "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

// FuzzPiece holds the hand-written messages to the generated code's reading of them.
func FuzzPiece(f *testing.F) {
	context := &core.Metadata{FilterMetadata: map[string]*structpb.Struct{subsetSpace: destinationMetadata("10.0.0.1:80")}}
	for _, message := range []*extproc.ProcessingRequest{
		{Request: &extproc.ProcessingRequest_ResponseBody{ResponseBody: &extproc.HttpBody{Body: bytes.Repeat([]byte("x"), 125)}}, MetadataContext: context},
		{Request: &extproc.ProcessingRequest_ResponseBody{ResponseBody: &extproc.HttpBody{EndOfStream: true}}},
		{Request: &extproc.ProcessingRequest_RequestBody{RequestBody: &extproc.HttpBody{Body: []byte("{}"), EndOfStream: true}}},
		{Request: &extproc.ProcessingRequest_ResponseTrailers{ResponseTrailers: &extproc.HttpTrailers{}}},
	} {
		data, _ := proto.Marshal(message)
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var message extproc.ProcessingRequest
		valid := proto.Unmarshal(data, &message) == nil
		canonical, _ := proto.MarshalOptions{Deterministic: true}.Marshal(&message)
		for s, want := range map[side]*extproc.HttpBody{requestSide: message.GetRequestBody(), replySide: message.GetResponseBody()} {
			piece, last, ok := s.readPiece(data)
			if valid && ok && (want == nil || !bytes.Equal(piece, want.Body) || last != want.EndOfStream) {
				t.Fatalf("read %q, %t from %v", piece, last, &message)
			}
			if _, _, ok := s.readPiece(canonical); valid && !ok && want != nil && len(message.ProtoReflect().GetUnknown()) == 0 {
				t.Fatalf("found no piece in %v", &message)
			}
			var answer extproc.ProcessingResponse
			err := proto.Unmarshal(s.appendPiece(nil, piece, last), &answer)
			body := map[side]*extproc.BodyResponse{requestSide: answer.GetRequestBody(), replySide: answer.GetResponseBody()}[s]
			if got := body.GetResponse().GetBodyMutation().GetStreamedResponse(); err != nil || got == nil || !bytes.Equal(got.Body, piece) || got.EndOfStream != last {
				t.Fatalf("wrote %q, %t as %v: %v", piece, last, &answer, err)
			}
		}
	})
}
