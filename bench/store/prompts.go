package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/pool"
	"github.com/stoker-llm/stoker/internal/store/wire"
	"github.com/stoker-llm/stoker/kv"
)

// open returns a store that admits every block to disk, and an engine's session with it.
func open(folder disk.Folder, hostBytes, diskBytes int64, blockBytes int) (*store.Store, *store.Session, error) {
	s, err := store.Open(store.Config{HostBytes: hostBytes, Disk: folder, DiskBytes: diskBytes, DiskTurnover: 1e9, Eviction: pool.Learned})
	if err != nil {
		return nil, nil, err
	}
	session, err := s.Hello(wire.Engine{BlockBytes: blockBytes, Namespace: strings.Repeat("0", 32)})
	if err != nil {
		return nil, nil, errors.Join(err, s.Close())
	}
	return s, session, nil
}

// prompt returns the nth of many prompts that share no block.
func prompt(n, blocks int) (run store.Run, keys []store.Key) {
	for i := range blocks {
		digest, hash := sha256.Sum256(fmt.Append(nil, n, i)), n*blocks+i
		keys = append(keys, store.Key(digest[:]))
		run.Blocks = append(run.Blocks, store.Block{Key: keys[i], Local: kv.LocalHash(hash), Sequence: kv.SequenceHash(hash)})
	}
	return run, keys
}

// reserve fails unless the whole run gets host memory.
func reserve(session *store.Session, run store.Run) (store.LeaseID, []int64, error) {
	lease, offsets, stop, err := session.Reserve(run)
	if err == nil && stop != store.Done {
		err = fmt.Errorf("the store took %d of %d blocks", len(offsets), len(run.Blocks))
	}
	return lease, offsets, err
}
