package rocewire

import "testing"

func TestUpdateWithoutCarrylessMultiplication(t *testing.T) {
	defer func(fold, multiply bool) { canFold, canMultiply = fold, multiply }(canFold, canMultiply)
	canFold, canMultiply = false, false
	TestUpdateAgreesWithPackageCRC32(t)
}
