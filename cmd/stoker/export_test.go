package main

import "github.com/alecthomas/kong"

// Grammar returns kong's model of the command line, for the tests in main_test.
func Grammar() (*kong.Application, error) {
	parser, err := newParser(&cli{})
	if err != nil {
		return nil, err
	}
	return parser.Model, nil
}
