gpus: 4
counts: {passed: 37, does not apply: 10}
does not apply:
  DeviceMesh now moves a mesh that is on a GPU to the CPU, and does not raise:
    - DeviceMeshTest::test_assert_invalid_mesh_tensor
  DeviceMesh.from_group now checks for the names of the dimensions first:
    - DeviceMeshTest::test_from_group_with_invalid_mesh
  It uses a private attribute that DeviceMesh or its environment no longer has:
    - DeviceMeshTest::test_from_group_with_global_pg
    - DeviceMeshTest::test_set_mesh_dim_group_options
    - DeviceMeshTestNDim::test_device_mesh_parent_child_hash
    - DeviceMeshTestNDim::test_from_group_with_mesh_shape
    - TestDeviceMeshGetItem::test_flatten_mesh_3d
    - TestMeshEnv::test_get_mesh_dim_by_name
    - TestMeshEnv::test_get_root_mesh_dim_*
