//go:build !linux

package xfer

import (
	"errors"
	"io/fs"
	"os"
)

func createNameless(string, fs.FileMode) *os.File { return nil }

func giveName(*os.File, string) error { return errors.ErrUnsupported }

func whyNotReplaceable(_, _ string) string { return "" }
