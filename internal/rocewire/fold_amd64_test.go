package rocewire

import "testing"

func TestUpdateOnOlderProcessors(t *testing.T) {
	defer func(a, b, c bool) { canFold512, canFold, canMultiply = a, b, c }(canFold512, canFold, canMultiply)
	canFold512 = false
	t.Run("without AVX-512", TestUpdateAgreesWithPackageCRC32)
	canFold = false
	t.Run("without VPCLMULQDQ", TestUpdateAgreesWithPackageCRC32)
	canMultiply = false
	t.Run("without PCLMULQDQ", TestUpdateAgreesWithPackageCRC32)
}
