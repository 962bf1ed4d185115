package dispatch

import (
	"encoding/binary"
	"errors"
	"math"
	"time"
)

const (
	// turnLength is enough for one router's news to reach the others. Routers beyond maxTurns share the last turn.
	turnLength, maxTurns = 20 * time.Millisecond, 8
	// newsHead is the length of a message less its worker, and maxWorkerID the longest of those.
	newsHead, maxWorkerID = 13, 4096
	// maxVisits bounds the engines that other routers can add to one history.
	maxVisits = 256
)

// Peers are the other routers, which share what they see of requests that fail.
type Peers interface {
	// Tell sends a message to the Hear of each. It must not block.
	Tell(message []byte)
	// Turn returns this router's place among all, from 1, or 0 if it is alone.
	Turn() int
}

// The layout is in internal/route/replica/doc.go.
type newsKind byte

const (
	servedNews newsKind = 1 + iota
	sentNews
	// leftNews, plus a strike, ends a stay.
	leftNews
	lastNews = leftNews + newsKind(hang)
)

// news is one thing that has happened to a suspect request.
type news struct {
	kind        newsKind
	fingerprint uint64
	age         time.Duration // Since it was sent to the worker.
	worker      string
}

func (w *watch) tell(n news) {
	if w.peers != nil {
		message := binary.LittleEndian.AppendUint64([]byte{byte(n.kind)}, n.fingerprint)
		message = binary.LittleEndian.AppendUint32(message, uint32(min(max(n.age.Milliseconds(), 0), math.MaxUint32)))
		w.peers.Tell(append(message, n.worker[:min(len(n.worker), maxWorkerID)]...))
	}
}

// Hear takes in what another router has told its Peers. It passes over kinds of news that it does not know.
func (d *Dispatcher) Hear(now time.Time, message []byte) error {
	if len(message) < newsHead || len(message) > newsHead+maxWorkerID {
		return errors.New("news of a failing request has the wrong length")
	}
	d.watch.hear(now, news{
		kind: newsKind(message[0]), fingerprint: binary.LittleEndian.Uint64(message[1:]),
		age: time.Duration(binary.LittleEndian.Uint32(message[9:])) * time.Millisecond, worker: string(message[newsHead:]),
	})
	return nil
}

func (w *watch) hear(now time.Time, n news) {
	w.mu.Lock()
	defer w.mu.Unlock()
	h := w.find(now, n.fingerprint)
	switch {
	case n.kind < servedNews || n.kind > lastNews:
	case n.kind == servedNews:
		w.prove(now, n.fingerprint)
		w.acquit(h)
	case w.isProven(now, n.fingerprint):
		if n.kind > leftNews {
			w.tell(news{kind: servedNews, fingerprint: n.fingerprint})
		}
	case len(h.visits) < maxVisits:
		v := h.visit(n.worker, now.Add(-n.age))
		v.afar = n.kind == sentNews
		if n.kind > leftNews {
			v.hit(now, strike(n.kind-leftNews))
		}
		h.tidy()
		w.keep(now, h)
	}
}

// Pause returns how long to wait before Reserve. Copies of a request may have failed on several
// routers at once, so those take turns to try again, and each counts the engines that the others have reached.
func (l *Leg) Pause() time.Duration {
	if peers := l.call.dispatcher.watch.peers; peers != nil && l.struck {
		return turnLength * time.Duration(min(peers.Turn(), maxTurns))
	}
	return 0
}
