package main

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/sim/mock"
)

func TestMockRoles(t *testing.T) {
	for flags, want := range map[mockSplitFlags]string{
		{SplitFlow: "vllm"}:                                  ",,",
		{SplitFlow: "vllm", Role: "both"}:                    "both,both,both",
		{SplitFlow: "sglang", PrefillWorkers: 1}:             "prefill,decode,decode",
		{SplitFlow: "vllm", PrefillWorkers: 3}:               "to decode",
		{SplitFlow: "vllm", PrefillWorkers: -1}:              "to decode",
		{SplitFlow: "vllm", PrefillWorkers: 1, Role: "both"}: "not both",
		{SplitFlow: "vllm-push"}:                             "needs --prefill-workers",
	} {
		got := flags.role(0).String() + "," + flags.role(1).String() + "," + flags.role(2).String()
		if err := flags.apply(new(mock.Config), 3, 1); err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%+v: got %q, want %q", flags, got, want)
		}
	}
}
