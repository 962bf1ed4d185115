package leanconn

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A link has the four ends of a relayed stream.
type link struct {
	engine, from, to, client net.Conn
	buffer                   [64]byte
	steps                    atomic.Int32
}

func newLink(t *testing.T) *link {
	l := new(link)
	for _, ends := range [][2]*net.Conn{{&l.engine, &l.from}, {&l.to, &l.client}} {
		a, b, stop, err := pipe()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(stop)
		*ends[0], *ends[1] = a, b
	}
	return l
}

func (l *link) copyOnce() error {
	n, err := l.from.Read(l.buffer[:])
	_, writeErr := l.to.Write(l.buffer[:n])
	return errors.Join(err, writeErr)
}

func (l *link) step() bool {
	defer l.steps.Add(1)
	for {
		if err := l.copyOnce(); err != nil {
			return errors.Is(err, ErrNotReady)
		}
	}
}

// relay copies as a caller of Follow does, and returns the error that ends that.
func (l *link) relay() error {
	defer l.to.Close()
	for {
		if _, err := Follow(l.from, l.to, time.Time{}, l.step); err != nil {
			return err
		}
		if err := l.copyOnce(); err != nil {
			return err
		}
	}
}

func followers() (n, inLoops int) {
	loops.Lock()
	defer loops.Unlock()
	for _, l := range loops.all {
		n += l.load
	}
	return n, len(loops.all)
}

func awaitFollowers(t *testing.T, want int) {
	t.Helper()
	testenv.Await(t, "the followers", func() bool { n, _ := followers(); return n == want })
}

// The last bytes come together with the close, which a short read would hide.
func TestEveryByteOfManyStreamsIsRelayedInOrder(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	const streams = 3 * loopShare
	var group sync.WaitGroup
	begin := make(chan struct{})
	for i := range streams {
		l, source := newLink(t), rand.NewChaCha8([32]byte{byte(i)})
		sent := make([]byte, 4000)
		_, _ = source.Read(sent)
		group.Go(func() {
			<-begin
			for rest, random := sent, rand.New(source); len(rest) > 0; {
				time.Sleep(time.Duration(random.IntN(2)) * time.Millisecond)
				n, _ := l.engine.Write(rest[:min(len(rest), 1<<random.IntN(12))])
				rest = rest[n:]
			}
			l.engine.Close()
		})
		group.Go(func() {
			if err := l.relay(); !errors.Is(err, io.EOF) {
				t.Errorf("stream %d ended with %v", i, err)
			}
			if got, err := io.ReadAll(l.client); !bytes.Equal(got, sent) || err != nil || l.steps.Load() == 0 {
				t.Errorf("stream %d has %d bytes after %d steps, and %v", i, len(got), l.steps.Load(), err)
			}
		})
	}
	awaitFollowers(t, streams)
	if _, n := followers(); n != 2 {
		t.Errorf("two processors have %d loops", n)
	}
	close(begin)
	group.Wait()
}

func TestFollowEndsOnWhatAReadWouldSee(t *testing.T) {
	for name, c := range map[string]struct {
		before, during func(l *link) error
		want           error
	}{
		"a close":        {during: func(l *link) error { return l.from.Close() }, want: net.ErrClosed},
		"a hang-up":      {during: func(l *link) error { return l.engine.Close() }, want: io.EOF},
		"a new deadline": {during: func(l *link) error { return l.from.SetDeadline(time.Now()) }, want: os.ErrDeadlineExceeded},
		"an old deadline": {
			before: func(l *link) error { return l.from.SetReadDeadline(time.Now().Add(50 * time.Millisecond)) }, want: os.ErrDeadlineExceeded,
		},
	} {
		l, ended := newLink(t), make(chan error)
		if c.before != nil {
			_ = c.before(l)
		}
		go func() { ended <- l.relay() }()
		if c.during != nil {
			awaitFollowers(t, 1)
			_ = c.during(l)
		}
		if err := <-ended; !errors.Is(err, c.want) {
			t.Errorf("%s gave %v", name, err)
		}
	}
	l, until := newLink(t), time.Now().Add(20*time.Millisecond)
	if _, err := Follow(l.from, l.to, until, l.step); err != nil || time.Now().Before(until) {
		t.Errorf("it ended %v early, with %v", time.Until(until), err)
	}
}

func TestAFullSocketHoldsUpNoOtherStream(t *testing.T) {
	for _, clientReads := range []bool{true, false} {
		slow, other := newLink(t), newLink(t)
		flood, flooded, ended := bytes.Repeat([]byte("0123456"), 3<<20), make(chan struct{}), make(chan error)
		go func() { ended <- other.relay() }()
		go func() {
			waited, err := Follow(slow.from, slow.to, time.Time{}, func() bool {
				if n, _ := slow.from.Read(slow.buffer[:]); n > 0 {
					_, _ = slow.to.Write(flood)
					_, _ = slow.to.Write([]byte("end"))
					close(flooded)
				}
				return true
			})
			if !waited {
				t.Error("it did not say that it had waited")
			}
			ended <- err
		}()
		awaitFollowers(t, 2)
		_, _ = slow.engine.Write([]byte("x"))
		<-flooded
		_, _ = other.engine.Write([]byte("y"))
		if _, err := other.client.Read(make([]byte, 1)); err != nil {
			t.Fatal(err)
		}
		if clientReads {
			got, _ := io.ReadAll(io.LimitReader(slow.client, int64(len(flood)+3)))
			if err := <-ended; err != nil || string(got) != string(flood)+"end" {
				t.Errorf("got %d bytes, and %v", len(got), err)
			}
		} else {
			_ = slow.to.SetWriteDeadline(time.Now())
			err := <-ended
			if _, later := slow.to.Write([]byte("z")); !errors.Is(err, os.ErrDeadlineExceeded) || !errors.Is(later, net.ErrClosed) {
				t.Errorf("got %v, and then %v", err, later)
			}
		}
		other.engine.Close()
		if err := <-ended; !errors.Is(err, io.EOF) {
			t.Errorf("the other stream ended with %v", err)
		}
	}
}

func TestAPanicGoesToTheCallerOfFollow(t *testing.T) {
	l, cause := newLink(t), make(chan any)
	go func() {
		defer func() { cause <- recover() }()
		_, _ = Follow(l.from, l.to, time.Time{}, func() bool {
			if n, _ := l.from.Read(l.buffer[:]); n > 0 {
				panic("a fault")
			}
			return true
		})
	}()
	awaitFollowers(t, 1)
	_, _ = l.engine.Write([]byte("x"))
	if text, _ := (<-cause).(string); !strings.HasPrefix(text, "a fault") {
		t.Errorf("got %q", text)
	}
}
