package leanconn

import (
	"cmp"
	"errors"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// loopShare is how many connections a loop takes before the next is used. Fewer loops mean fewer
// wake-ups, and this many streams of 100 tokens a second keep one busy for about a tenth of the time.
const loopShare = 64

// A loop serves its followers from one goroutine, which waits for an epoll set as others wait for a socket.
// There is at most one for each processor, and each lasts for as long as it has followers.
type loop struct {
	file  *os.File
	epoll int
	load  int // The lock of loops guards it.

	mu        sync.Mutex
	followers map[int32]*follower
	lastID    int32
}

var loops struct {
	sync.Mutex
	all []*loop
}

// chooseLoop returns a loop whose load counts one more.
func chooseLoop() (*loop, error) {
	loops.Lock()
	defer loops.Unlock()
	var l *loop
	if i := slices.IndexFunc(loops.all, func(l *loop) bool { return l.load < loopShare }); i >= 0 {
		l = loops.all[i]
	} else if len(loops.all) >= runtime.GOMAXPROCS(0) {
		l = slices.MinFunc(loops.all, func(a, b *loop) int { return cmp.Compare(a.load, b.load) })
	} else {
		var err error
		if l, err = startLoop(); err != nil {
			return nil, err
		}
		loops.all = append(loops.all, l)
	}
	l.load++
	return l, nil
}

// release undoes chooseLoop.
func (l *loop) release() {
	loops.Lock()
	l.load--
	unused := l.load == 0
	if unused {
		loops.all = slices.DeleteFunc(loops.all, func(other *loop) bool { return other == l })
	}
	loops.Unlock()
	if unused {
		l.file.Close()
	}
}

func startLoop() (*loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(epoll, true)
	file := os.NewFile(uintptr(epoll), "epoll")
	raw, rawErr := file.SyscallConn()
	// Only a file that the runtime can wait for takes a deadline.
	if err := errors.Join(err, rawErr, file.SetDeadline(time.Time{})); err != nil {
		file.Close()
		return nil, err
	}
	l := &loop{file: file, epoll: epoll, followers: map[int32]*follower{}}
	go raw.Read(l.serve) //nolint:errcheck // It ends only when the file is closed.
	return l, nil
}

// join has a loop serve a follower whenever bytes arrive on the socket, or are there already.
func join(socket syscall.RawConn, f *follower) (leave func(), err error) {
	l, err := chooseLoop()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	for l.lastID++; l.followers[l.lastID] != nil; { // The ids have come round.
		l.lastID++
	}
	id := l.lastID
	l.followers[id] = f
	l.mu.Unlock()
	leave = func() {
		_ = l.control(unix.EPOLL_CTL_DEL, socket, id) // A closed socket has left by itself.
		l.mu.Lock()
		delete(l.followers, id)
		l.mu.Unlock()
		l.release()
	}
	if err := l.control(unix.EPOLL_CTL_ADD, socket, id); err != nil {
		leave()
		return nil, err
	}
	return leave, nil
}

// unusual are the events after which a short read does not show that nothing is left.
const unusual = unix.EPOLLRDHUP | unix.EPOLLHUP | unix.EPOLLERR | unix.EPOLLPRI

func (l *loop) control(op uintptr, socket syscall.RawConn, id int32) error {
	var errno syscall.Errno
	err := socket.Control(func(fd uintptr) {
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET | unusual, Fd: id}
		_, _, errno = syscall.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(l.epoll), op, fd, uintptr(unsafe.Pointer(&event)), 0, 0)
	})
	if errno != 0 {
		return errno
	}
	return err
}

// serve takes a step for each follower that has bytes. It returns false in order to be called again when more do.
func (l *loop) serve(epoll uintptr) bool {
	for {
		var events [loopShare]unix.EpollEvent
		n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, epoll, uintptr(unsafe.Pointer(&events)), loopShare, 0, 0, 0)
		if errno != 0 { // Only a signal can make it fail.
			continue
		}
		for _, event := range events[:n] {
			l.mu.Lock()
			f := l.followers[event.Fd]
			l.mu.Unlock()
			switch {
			case f == nil:
			case event.Events&unusual != 0:
				f.recall()
			default:
				f.serve()
			}
		}
		if n < loopShare {
			return false
		}
	}
}
