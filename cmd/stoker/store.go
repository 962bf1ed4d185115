package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/engine"
	"github.com/stoker-llm/stoker/internal/store"
	"github.com/stoker-llm/stoker/internal/store/control"
	"github.com/stoker-llm/stoker/internal/store/disk"
	"github.com/stoker-llm/stoker/internal/store/peer"
	"github.com/stoker-llm/stoker/internal/store/pool"
)

type storeCommand struct {
	Socket string   `required:"" placeholder:"PATH" help:"Unix socket for the engines' connectors. Only this user can open it."`
	Admin  string   `default:"127.0.0.1:8082" help:"Address of /pools and /metrics."`
	Worker []string `sep:"none" placeholder:"SPEC" help:"An engine whose device pool the controller should reach, if it has no connector or needs api-key= (repeatable)."`

	HostSize     byteSize      `placeholder:"SIZE" help:"Shared memory for blocks. The default is 4GiB, or half of the container's memory limit if that is less."`
	DiskDir      string        `placeholder:"DIR" help:"Folder of the disk tier. Without it there is none."`
	DiskSize     byteSize      `placeholder:"SIZE" help:"Cap on the files in --disk-dir. The default is 16GiB, or the size that they already have if that is more."`
	DiskTurnover float64       `default:"3" help:"Times a day that blocks not yet reused may fill the disk; 0 admits only reused blocks."`
	Eviction     pool.Eviction `default:"learned" help:"Which block makes room: learned or lru."`

	Peers      peerFlags     `embed:""`
	S3         string        `name:"s3" env:"STOKER_S3" placeholder:"URL" help:"Bucket for reused and drained prefixes: s3://BUCKET/PREFIX, or http(s)://HOST:PORT/BUCKET/PREFIX. Keys and region come from the AWS variables, credentials file or role."`
	DrainGrace time.Duration `default:"${drain_grace}" help:"How long a store that is told to stop may go on giving its blocks to peers and S3."`

	Access adminFlags `embed:""`

	Bus  bus.Config `embed:""`
	Name string     `help:"The store's name on the bus. The default is the machine's."`
}

func (c *storeCommand) Run(ctx context.Context, log *slog.Logger) (err error) {
	controller, err := c.check()
	if err != nil {
		return err
	}
	controller.S3, err = c.s3Tier(log)
	if err != nil {
		return err
	}
	files := new(access.Files)
	admin, err := c.Access.load(files)
	if err != nil {
		return err
	}
	// Opening the store comes last, since a smaller --disk-size would discard blocks.
	socket, err := store.Listen(c.Socket)
	if err != nil {
		return fmt.Errorf("--socket: %w", err)
	}
	defer socket.Close()
	peers, err := c.Peers.open(files, log)
	if err != nil {
		return err
	}
	if peers != nil && peers.Listener != nil {
		defer peers.Listener.Close()
	}
	limit, _ := memlimit.FromCgroup() // It is 0 if there is none, or none can be read.
	c.HostSize = hostSize(c.HostSize, limit, log)
	c.DiskSize, err = diskSize(c.DiskSize, c.DiskDir, log)
	if err != nil {
		return err
	}
	config := store.Config{HostBytes: int64(c.HostSize), DiskBytes: int64(c.DiskSize), DiskTurnover: c.DiskTurnover, Eviction: c.Eviction, Log: log}
	if c.DiskDir != "" {
		config.Disk, err = disk.LockFolder(c.DiskDir)
		if err != nil {
			return fmt.Errorf("--disk-dir: %w", err)
		}
	}
	port, err := admin.Listen(c.Admin, log)
	if err != nil {
		if config.Disk != nil {
			config.Disk.Close()
		}
		return fmt.Errorf("--admin: %w", err)
	}
	defer port.Close()
	controller.Store, err = store.Open(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, controller.Store.Close()) }()
	var lulls []func(context.Context)
	if peers != nil {
		controller.Peers, err = peer.Start(controller.Store, *peers)
		if err != nil {
			return err
		}
		defer controller.Peers.Close()
		lulls = append(lulls, controller.Peers.AwaitLull)
	}
	if controller.S3 != nil {
		controller.S3.Start(controller.Store, lulls...)
		defer controller.S3.Close()
	}

	if c.Bus.Enabled() {
		b, err := bus.Open(c.Bus, "stoker store "+c.Name, log)
		if err != nil {
			return err
		}
		defer b.Close()
		if err := controller.Serve(ctx, b, c.Name); err != nil {
			return err
		}
		if peers != nil {
			if err := controller.Peers.Join(b); err != nil {
				return err
			}
		}
	}
	defer port.Close() // Before the store.
	go port.Serve(controller.Handler(files))
	go files.Run(ctx, log)
	log.Info("storing", "socket", c.Socket, "admin", port.URL, "host", humanize.IBytes(uint64(c.HostSize)), "disk", humanize.IBytes(uint64(c.DiskSize)))
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer context.AfterFunc(ctx, func() {
		defer stop()
		grace, cancel := context.WithTimeout(serving, c.DrainGrace)
		defer cancel()
		controller.Store.Drain(grace)
		for _, lull := range lulls { // A peer may be reading for a request.
			lull(grace)
		}
	})()
	controller.Store.Serve(serving, socket)
	log.Info("shutting down")
	return nil
}

// check refuses flags that make no sense, and returns a controller with no store yet.
func (c *storeCommand) check() (_ *control.Controller, err error) {
	if err := c.Bus.Check(); err != nil {
		return nil, err
	}
	if c.Bus.Enabled() && c.Name == "" {
		c.Name, err = os.Hostname()
		if err != nil {
			return nil, fmt.Errorf("--name: %w", err)
		}
	}

	switch {
	case c.DiskDir == "" && c.DiskSize != 0:
		return nil, errors.New("--disk-size needs --disk-dir")
	case !(c.DiskTurnover >= 0):
		return nil, errors.New("--disk-turnover must not be negative")
	case c.DrainGrace < 0:
		return nil, errors.New("--drain-grace must not be negative")
	}
	controller := new(control.Controller)
	for _, text := range words(c.Worker) {
		spec, err := engine.ParseSpec(text)
		if err != nil {
			return nil, fmt.Errorf("--worker: %w", err)
		}
		controller.Workers = append(controller.Workers, spec)
	}
	return controller, nil
}
