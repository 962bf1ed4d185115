// Package s3test gives tests a real S3 server, SeaweedFS, and a proxy that makes it fail.
package s3test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// The server's one identity, and the bucket that it starts with.
const (
	AccessKey = "canary-access"
	SecretKey = "canary-secret"
	Region    = "us-east-1"
	Bucket    = "cache"
)

// Env holds the variables of a process that uses the server. With them it looks for no metadata service.
var Env = []string{
	"AWS_ACCESS_KEY_ID=" + AccessKey, "AWS_SECRET_ACCESS_KEY=" + SecretKey, "AWS_SESSION_TOKEN=",
	"AWS_REGION=" + Region, "AWS_EC2_METADATA_DISABLED=true",
}

// Setenv gives Env to the test's own process.
func Setenv(tb testing.TB) {
	for _, pair := range Env {
		name, value, _ := strings.Cut(pair, "=")
		tb.Setenv(name, value)
	}
}

// A Server lasts until the test ends. It takes seconds to start, so let subtests share one, each with a prefix.
type Server struct {
	// Address is its host and port.
	Address string
	client  *minio.Client
}

// Start starts a server on loopback, whose Bucket has one object, "ready".
func Start(tb testing.TB) *Server { return StartOn(tb, "127.0.0.1") }

// StartOn is Start on another of the machine's addresses, such as that of a test's bridge.
func StartOn(tb testing.TB, ip string) *Server {
	tb.Helper()
	weed, dir, port := testenv.Installed(tb, "seaweedfs", "bin", "weed"), tb.TempDir(), testenv.Port(tb)
	identities := fmt.Sprintf(`{"identities": [{"name": "test", "credentials": [{"accessKey": %q, "secretKey": %q}], "actions": ["Admin", "Read", "Write", "List"]}]}`, AccessKey, SecretKey)
	check(tb, os.WriteFile(filepath.Join(dir, "s3.json"), []byte(identities), 0o600))
	args := []string{
		"server", "-dir=.", "-ip=" + ip, "-ip.bind=" + ip, "-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32",
		"-master.peers=none", "-master.electionTimeout=100ms", "-master.heartbeatInterval=20ms", // It is alone, so need not wait for an election.
		"-filer", "-s3", "-s3.port=" + port, "-s3.port.iceberg=0", "-s3.config=s3.json",
	}
	ports := []string{port}
	for _, name := range []string{"master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port", "filer.port.grpc", "s3.port.grpc"} {
		ports = append(ports, testenv.Port(tb))
		args = append(args, "-"+name+"="+ports[len(ports)-1])
	}
	var log bytes.Buffer
	process := exec.Command(weed, args...)
	process.Dir, process.Stdout, process.Stderr = dir, &log, &log
	process.Env = append(os.Environ(), "WEED_MASTER_VOLUME_GROWTH_COPY_1=1") // Not seven volumes for each bucket.
	check(tb, process.Start())
	transport, ready := new(http.Transport), false
	tb.Cleanup(func() {
		transport.CloseIdleConnections()
		_ = process.Process.Kill() // It may have failed to start.
		if _ = process.Wait(); !ready {
			tb.Log(log.String())
		}
		for _, port := range ports { // No flag moves most of its Unix sockets.
			sockets, _ := filepath.Glob("/tmp/seaweedfs-*-" + port + ".sock")
			for _, socket := range sockets {
				os.Remove(socket)
			}
		}
	})

	s := &Server{Address: net.JoinHostPort(ip, port)}
	var err error
	s.client, err = minio.New(s.Address, &minio.Options{Creds: credentials.NewStaticV4(AccessKey, SecretKey, ""), Region: Region, Transport: transport, MaxRetries: 1})
	check(tb, err)
	written := 0 // A new master takes one write, and then holds the others up until it has led for 10 s.
	testenv.AwaitWithin(tb, 2*time.Minute, "SeaweedFS to take objects", func() bool {
		ctx, cancel := context.WithTimeout(tb.Context(), time.Second)
		defer cancel()
		_ = s.client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{}) // An earlier try may have made it.
		_, err := s.client.PutObject(ctx, Bucket, "ready", bytes.NewReader(make([]byte, 1<<16)), 1<<16, minio.PutObjectOptions{})
		if err == nil {
			written++
		}
		return written == 3
	})
	ready = true
	return s
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// URL returns the value of --s3 for a prefix of Bucket.
func (s *Server) URL(prefix string) string {
	return "http://" + s.Address + "/" + Bucket + "/" + prefix
}

// Names lists the objects of Bucket whose names have a prefix, in order.
func (s *Server) Names(tb testing.TB, prefix string) (names []string) {
	tb.Helper()
	for object := range s.client.ListObjectsIter(tb.Context(), Bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		check(tb, object.Err)
		names = append(names, object.Key)
	}
	return names
}

// Get returns an object's bytes.
func (s *Server) Get(tb testing.TB, name string) []byte {
	tb.Helper()
	object, err := s.client.GetObject(tb.Context(), Bucket, name, minio.GetObjectOptions{})
	check(tb, err)
	defer object.Close()
	data, err := io.ReadAll(object)
	check(tb, err)
	return data
}

// Put writes an object.
func (s *Server) Put(tb testing.TB, name string, data []byte) {
	tb.Helper()
	_, err := s.client.PutObject(tb.Context(), Bucket, name, bytes.NewReader(data), int64(len(data)), minio.PutObjectOptions{})
	check(tb, err)
}

// Remove deletes an object.
func (s *Server) Remove(tb testing.TB, name string) {
	tb.Helper()
	check(tb, s.client.RemoveObject(tb.Context(), Bucket, name, minio.RemoveObjectOptions{}))
}
