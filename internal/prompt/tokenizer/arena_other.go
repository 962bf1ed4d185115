//go:build !linux

package tokenizer

func adviseHugePages([]byte) {}
