//go:build !linux

package linkwatch

import "os"

func subscribe() (*os.File, error) { return nil, nil }

func awaitEvents(*os.File) bool { return false }
