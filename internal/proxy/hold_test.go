package proxy

import "testing"

func TestRepliesTakeOnlyTheirShareOfMemory(t *testing.T) {
	p := &Proxy{Config: Config{MaxBodyMemory: replyShare << 20}}
	first, second := p.newHold(nil), p.newHold(nil)
	if !first.grow(1<<20) || second.grow(smallReply+1) || !second.grow(smallReply) || p.bodyBytes.Load() != 1<<20 {
		t.Errorf("replies hold %d and %d bytes, and %d are counted", cap(first.data), cap(second.data), p.bodyBytes.Load())
	}
	if first.shrink(); !second.grow(1<<20) || cap(first.data) != smallReply {
		t.Error("memory that was given back cannot be used")
	}
	second.closed = true
	if second.drop(); p.bodyBytes.Load() != 0 {
		t.Errorf("%d bytes are still counted", p.bodyBytes.Load())
	}
}
