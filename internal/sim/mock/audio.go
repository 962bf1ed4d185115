package mock

import (
	"bytes"
	"cmp"
	"io"
	"strings"
)

// transcript is what the mock hears in any sound.
const transcript = "The mock engine hears the same words in every sound."

// transcribe answers at once, and counts a second for each 32,000 bytes.
func (s *Server) transcribe(c *call) error {
	c.Body = io.NopCloser(bytes.NewReader(c.body))
	if err := c.ParseMultipartForm(maxBodyBytes); err != nil || len(c.MultipartForm.File["file"]) == 0 {
		return invalid("file", "Field required: file")
	}
	model := cmp.Or(c.PostFormValue("model"), s.config.Model)
	if _, err := s.findModel(model); err != nil {
		return err
	}
	if !strings.EqualFold(c.PostFormValue("stream"), "true") {
		return c.reply(object{"text": transcript, "usage": object{"type": "duration", "seconds": 1 + c.MultipartForm.File["file"][0].Size/32000}})
	}
	c.w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	for word := range strings.SplitAfterSeq(transcript, " ") {
		c.flush(appendEvent(nil, object{"object": "transcription.chunk", "model": model, "choices": []object{{"delta": object{"content": word}}}}))
	}
	c.flush([]byte("data: [DONE]\n\n"))
	return nil
}
