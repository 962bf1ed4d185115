package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"

	"github.com/stoker-llm/stoker/internal/fleet/discovery"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// A launch is one way in which a deployment file starts stoker.
type launch struct {
	args []string
	env  map[string]string
	// killedAfter is how long the process has after SIGTERM, where the file says.
	killedAfter time.Duration
}

// check parses the launch as the binary would.
func (l launch) check(t *testing.T) {
	for name, value := range l.env {
		t.Setenv(name, value)
	}
	parser, err := newParser(&cli{})
	if err != nil {
		t.Fatal(err)
	}
	command, err := parser.Parse(l.args)
	if err != nil {
		t.Fatalf("stoker %s: %v", strings.Join(l.args, " "), err)
	}
	var shutdown time.Duration
	for _, flag := range command.Flags() {
		switch value := command.FlagValue(flag); flag.Name {
		case "shutdown-grace":
			shutdown = value.(time.Duration)
		case "worker":
			specs, _ := value.([]string)
			for _, spec := range words(specs) {
				if _, err := discovery.ParseEntry(spec); err != nil {
					t.Error(err)
				}
			}
		}
	}
	if l.killedAfter > 0 && l.killedAfter <= shutdown {
		t.Errorf("the process may take %v to shut down, and is killed after %v", shutdown, l.killedAfter)
	}
	for name := range l.env {
		read := func(flag *kong.Flag) bool { return slices.Contains(flag.Envs, name) }
		if strings.HasPrefix(name, "STOKER_") && !slices.ContainsFunc(command.Flags(), read) {
			t.Errorf("stoker %s does not read %s", command.Command(), name)
		}
	}
}

func repositoryFile(t *testing.T, path string) []byte {
	data, err := os.ReadFile(filepath.Join(testenv.Root(t), path))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestTheImagesCommandParses(t *testing.T) {
	var l launch
	_, list, _ := bytes.Cut(repositoryFile(t, "Dockerfile"), []byte("\nCMD "))
	if err := json.Unmarshal(list, &l.args); err != nil {
		t.Fatal(err)
	}
	l.check(t)
}

func TestTheImageIsBuiltWithTheMakefilesGo(t *testing.T) {
	version := regexp.MustCompile(`GOTOOLCHAIN := go(\S+)`).FindSubmatch(repositoryFile(t, "Makefile"))[1]
	if !bytes.Contains(repositoryFile(t, "Dockerfile"), []byte(" golang:"+string(version)+" ")) {
		t.Errorf("the Dockerfile does not start from golang:%s", version)
	}
}

func TestComposeCommandsParse(t *testing.T) {
	var file struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
			Grace       string `yaml:"stop_grace_period"`
			Healthcheck struct{ Test []string }
		}
	}
	// A variable stands for its default, and a required one for a secret.
	text := regexp.MustCompile(`\$\{\w+:-(.*)\}`).ReplaceAll(repositoryFile(t, "deploy/compose/compose.yaml"), []byte("$1"))
	text = regexp.MustCompile(`\$\{\w+:\?.*\}`).ReplaceAll(text, []byte("secret"))
	if err := yaml.Unmarshal(text, &file); err != nil || len(file.Services) == 0 {
		t.Fatalf("%d services: %v", len(file.Services), err)
	}
	for name, service := range file.Services {
		grace, err := time.ParseDuration(cmp.Or(service.Grace, "10s"))
		if err != nil {
			t.Fatal(err)
		}
		t.Run(name, launch{service.Command, service.Environment, grace}.check)
		if test := service.Healthcheck.Test; test != nil { // CMD, stoker, and the arguments.
			t.Run(name+" health check", launch{args: test[2:]}.check)
		}
	}
}

type manifestPod struct {
	GraceSeconds   int                 `yaml:"terminationGracePeriodSeconds"`
	InitContainers []manifestContainer `yaml:"initContainers"`
	Containers     []manifestContainer
}

type manifestContainer struct {
	Name, Image string
	Args        []string
	Env         []struct{ Name, Value string }
}

func manifestPods(t *testing.T, path string) (pods []manifestPod) {
	for decoder := yaml.NewDecoder(bytes.NewReader(repositoryFile(t, path))); ; {
		var object struct {
			Spec struct{ Template struct{ Spec manifestPod } }
		}
		if err := decoder.Decode(&object); errors.Is(err, io.EOF) {
			return pods
		} else if err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		pods = append(pods, object.Spec.Template.Spec)
	}
}

// patched returns the launch with a container's settings laid over it.
func (l launch) patched(c manifestContainer, graceSeconds int) launch {
	env := map[string]string{}
	maps.Copy(env, l.env)
	expand := func(text string) string {
		for name, value := range env {
			text = strings.ReplaceAll(text, "$("+name+")", value)
		}
		return text
	}
	for _, variable := range c.Env {
		env[variable.Name] = cmp.Or(expand(variable.Value), "192.0.2.1") // It does for a name, an address and a secret.
	}
	if c.Args != nil {
		l.args = c.Args
	}
	return launch{l.args, env, cmp.Or(time.Duration(graceSeconds)*time.Second, l.killedAfter, 30*time.Second)}
}

func TestKubernetesCommandsParse(t *testing.T) {
	launches := map[string]launch{} // By container. The base comes before what patches it.
	paths, _ := filepath.Glob(filepath.Join(testenv.Root(t), "deploy/kubernetes/*/*.yaml"))
	for _, path := range paths {
		path, _ = filepath.Rel(testenv.Root(t), path)
		for _, pod := range manifestPods(t, path) {
			for _, c := range append(pod.InitContainers, pod.Containers...) {
				if c.Image == "stoker" {
					launches[c.Name] = launches[c.Name].patched(c, pod.GraceSeconds)
					t.Run(path+" "+c.Name, launches[c.Name].check)
				}
			}
		}
	}
	if got := slices.Sorted(maps.Keys(launches)); !slices.Equal(got, []string{"agent", "router", "store"}) {
		t.Errorf("the containers found are %v", got)
	}
}

func TestTheSwitchingGuideMapsToRealFlags(t *testing.T) {
	parser, err := newParser(&cli{})
	if err != nil {
		t.Fatal(err)
	}
	known := map[string]bool{}
	_ = kong.Visit(parser.Model, func(node kong.Visitable, next kong.Next) error {
		if flag, ok := node.(*kong.Flag); ok {
			known["--"+flag.Name] = true
		}
		return next(nil)
	})
	_, tables, _ := strings.Cut(string(repositoryFile(t, "docs/switching.md")), "## From Dynamo")
	rows := regexp.MustCompile(`(?m)^\| .* \| (.*) \|$`).FindAllStringSubmatch(tables, -1)
	if len(rows) == 0 {
		t.Error("the guide has no tables")
	}
	for _, row := range rows {
		for _, flag := range regexp.MustCompile(`--[a-z-]+`).FindAllString(row[1], -1) {
			if !known[flag] {
				t.Errorf("stoker has no %s", flag)
			}
		}
	}
}
