package main

import (
	"slices"

	"github.com/alecthomas/kong"
)

// flagNamed returns the flag of that name, or nil.
func flagNamed(flags []*kong.Flag, name string) *kong.Flag {
	if i := slices.IndexFunc(flags, func(flag *kong.Flag) bool { return flag.Name == name }); i >= 0 {
		return flags[i]
	}
	return nil
}

// childNamed returns the subcommand of that name, or nil.
func childNamed(parent *kong.Node, name string) *kong.Node {
	for _, child := range visibleChildren(parent) {
		if child.Name == name {
			return child
		}
	}
	return nil
}

func visibleChildren(parent *kong.Node) []*kong.Node {
	return slices.DeleteFunc(slices.Clone(parent.Children), func(child *kong.Node) bool { return child.Hidden })
}
